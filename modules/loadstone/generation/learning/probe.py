"""Has a template write short replies, and compares them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loadstone.generation.dialects.dialect import (
    TAG,
    Dialect,
)
from loadstone.generation.dialects.switches import Variables, learn_switches
from loadstone.generation.sandbox import TemplateRefusalError
from loadstone.generation.templates import Template, spelt_in
from loadstone.generation.tools import Function
from loadstone.message import Message, Part, Reasoning, Text, ToolCall, ToolResult

# The parts of the replies. No template has these words in it.
QUESTION, THOUGHT, ANSWER, RESULT = "ProbeQuestion", "ProbeThought", "ProbeAnswer", "ProbeResult"
KEYS, VALUES = ("probe_key_a", "probe_key_b"), ("ProbeValueA", "ProbeValueB")
FIRST = ToolCall("first", "probe_function_one", dict(zip(KEYS, VALUES, strict=True)))
SECOND = replace(FIRST, id="second", name="probe_function_two")
_PARAMETERS = {"properties": {key: {"type": "string", "description": ""} for key in KEYS}, "required": []}
FUNCTIONS = tuple(Function(call.name, "A probe.", _PARAMETERS) for call in (FIRST, SECOND))
_TOOLS = {"tools": [{"type": "function", "function": function.described} for function in FUNCTIONS]}
RESULTS = [Message("user", parts=[ToolResult(FIRST.id, RESULT)])]


class Probe:
    def __init__(self, template: Template) -> None:
        self.template, tokenizer = template, template.tokenizer
        self.source = tokenizer.chat_template or ""
        self.tokens = {
            *tokenizer.control_tokens,
            *(one for one in tokenizer.added_tokens if re.search(r"[^\w\s]", one)),
        }
        self.seen: set[str] = spelt_in(self.source, self.tokens)  # the tokens that the template has, or has written
        self._rendered: dict[str, str] = {}
        self._tools: Variables = {}
        self._choose_content()
        if "tools" in self.source and self.whole([], _TOOLS, is_prompt=True):
            self._tools = _TOOLS
        self.switches = learn_switches(self.source, lambda values: self.whole([], values, is_prompt=True))
        self._choose_conventions()

    def whole(self, later: Sequence[Message], variables: Variables, *, is_prompt: bool = False) -> str:
        """The text of a question and the `later` messages. Empty if the template refuses them."""
        variables = {**self._tools, **variables, "add_generation_prompt": is_prompt}
        if self.source and (key := repr((later, variables, self.template.conventions))) not in self._rendered:
            self._rendered[key] = ""
            with suppress(TemplateRefusalError):
                self._rendered[key] = self.template.apply([Message("user", QUESTION), *later], variables)
            self.seen |= spelt_in(self._rendered[key], self.tokens)
        return self._rendered[key] if self.source else ""

    def reply(self, *parts: Part, thinks: bool = True, then: Sequence[Message] = ()) -> str:
        """All that follows the question. With no parts, the prompt for a reply."""
        reply = [Message("assistant", parts=parts)] if parts else []
        variables = self.switches.on if thinks else self.switches.off
        text = self.whole([*reply, *then], variables, is_prompt=not parts or bool(then))
        return text.partition(QUESTION)[2]

    def _choose_content(self) -> None:
        """A vision model's template may take a list of parts, and may take nothing else."""
        if "image" not in self.source:
            return
        text = {"type": "text", "text": QUESTION}
        as_string, as_list, with_picture = map(self._with_content, (QUESTION, [text], [{"type": "image"}, text]))
        if QUESTION not in as_string and QUESTION in as_list:
            self.adopt(text_in_parts=True)
        if QUESTION in as_list and not re.search("[\"']type", as_list):
            mark = with_picture.removeprefix(start := self.common(as_list, with_picture))
            mark = mark.removesuffix(self.common(as_list.removeprefix(start), mark, at_end=True)).strip()
            if spelt_in(mark, self.tokens):  # so no message can spell it
                self.adopt(picture_mark=mark)

    def _with_content(self, content: object) -> str:
        with suppress(TemplateRefusalError):
            text = self.template.render([{"role": "user", "content": content}], {})
            self.seen |= spelt_in(text, self.tokens)
            return text
        return ""

    def _choose_conventions(self) -> None:
        def choose(holds: Callable[[], bool], **change: bool) -> None:
            """Makes the change if something holds with it, and not without."""
            usual = self.template
            if not holds():
                self.adopt(**change)
                self.template = self.template if holds() else usual

        if self.reply(Text(ANSWER), thinks=False).startswith(f"{self.reply(thinks=False)} {ANSWER}"):
            self.adopt(space_before_reply=True)
        if "tool_calls" in self.source:
            choose(lambda: bool(self.reply(FIRST)), always_has_reasoning=True)
            choose(lambda: VALUES[0] in (text := self.reply(FIRST)) and "{'" not in text, arguments_as_text=True)
            choose(lambda: FIRST.name in self.reply(FIRST), ids_name_functions=True)
            choose(lambda: FIRST.name in self.reply(Text(ANSWER), FIRST), calls_apart=True)
            if f"functions.{FIRST.name}:0" in self.reply(FIRST):  # Kimi's results are matched to that
                self.adopt(ids_name_functions=True)
        if "thinking" in self.source:
            choose(lambda: bool(self.thought) and not re.search("[\"']type", self.thought), reasoning_in_blocks=True)

    def adopt(self, **conventions: Any) -> None:
        self.template = replace(self.template, conventions=replace(self.template.conventions, **conventions))

    def atoms(self, text: str) -> list[str]:
        """Texts are cut only between these: tokens, tags, words and signs."""
        tokens = sorted(spelt_in(text, self.seen), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), TAG.pattern, r"\w+", r"(?s:.)"]), text)

    def common(self, *texts: str, at_end: bool = False) -> str:
        step, common = -1 if at_end else 1, list[str]()
        for atoms in zip(*(self.atoms(text)[::step] for text in texts), strict=False):
            if len({*atoms}) > 1:
                break
            common.append(atoms[0])
        return "".join(common[::step])

    def after_first_tag(self, text: str) -> int:
        atoms = self.atoms(text)
        at = next((at for at, atom in enumerate(atoms) if atom in self.seen or TAG.fullmatch(atom)), len(atoms))
        return len("".join(atoms[: at + 1]))

    @property
    def thought(self) -> str:
        """A reply with reasoning. Some templates keep that only before a call."""
        replies = (self.reply(Reasoning(THOUGHT), last) for last in (Text(ANSWER), FIRST))
        return next((text for text in replies if THOUGHT in text), "")

    def at_start(self, dialect: Dialect, *parts: Part) -> str:
        """What the model itself writes of a reply with no reasoning."""
        text, prompt = self.reply(*parts, thinks=False), self.reply(thinks=False)
        opening, closing = dialect.reasoning_opening.strip(), dialect.reasoning_closing.strip()
        is_ready = text.startswith(prompt) and not prompt.rstrip().endswith(opening)
        if not text.startswith(prompt):  # it has more, such as an empty block or a last instruction
            text = text.removeprefix(self.common(text, prompt))
            first = "".join(self.atoms(text)[:1])
            text = text.removeprefix(first) if first in self.seen and prompt.endswith(first) else text
        else:
            text = text.removeprefix(prompt)
        if opening and text.lstrip().startswith(opening):
            text, is_ready = text.lstrip().removeprefix(opening), False
        return (
            text.lstrip().removeprefix(closing)
            if closing and not is_ready and text.lstrip().startswith(closing)
            else text
        )

    @property
    def turn_end(self) -> str:
        return self.reply(Text(ANSWER), thinks=False).partition(ANSWER)[2].strip()

    @property
    def after_answer(self) -> list[str]:
        return self.controls_in(self.turn_end)

    def controls_in(self, text: str) -> list[str]:
        return [atom for atom in self.atoms(text) if atom in self.template.tokenizer.control_tokens]
