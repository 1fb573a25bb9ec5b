"""From a conversation to the text that a model expects."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from loadstone.engine.tokenizers.base import LITERAL_MARK, REASONING_TAGS, TokenizerInfo
from loadstone.generation.picture_prompts import LABEL
from loadstone.generation.sandbox import TemplateError, TemplateRefusalError, TemplateSandbox
from loadstone.message import Message, Part, Reasoning, Text, ToolCall, ToolResult

# For models with no template.
_SPEAKERS = {"system": "System", "user": "User", "assistant": "Assistant"}
_PLAIN_OPENING = "The following is a conversation between a user and a helpful assistant."


@dataclass(frozen=True)
class Conventions:
    """How a template wants its messages, where templates differ."""

    reasoning_in_blocks: bool = False  # as a part of the content, and not as a field beside it
    always_has_reasoning: bool = False  # a reply needs the field, even if it is empty
    arguments_as_text: bool = False
    ids_name_functions: bool = False
    calls_apart: bool = False  # it would leave out the calls of a message that has text
    one_call_each: bool = False  # of a message's calls, it would write only the first
    text_in_parts: bool = False  # it takes a message's content only as a list
    space_before_reply: bool = False  # its prompt ends in a colon or the like, and the model writes the space
    picture_mark: str = ""  # what it writes for a picture in such a list


@dataclass(frozen=True)
class Template:
    sandbox: TemplateSandbox
    tokenizer: TokenizerInfo
    conventions: Conventions = Conventions()

    def prompt(self, turns: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """For the next reply. A template that refuses the turns, or drops system text, gets them reshaped."""
        if self.tokenizer.chat_template is None:
            return _plain_dialogue(turns, self.tokenizer.turn_gap)
        system_texts = [turn.content.strip() for turn in turns if turn.role == "system"]
        outcomes: list[str | TemplateRefusalError] = []
        for shape in _shapes(_one_call_each(turns) if self.conventions.one_call_each else turns):
            try:
                text = self.apply(shape, {"add_generation_prompt": True, **variables})
            except TemplateRefusalError as refusal:
                outcomes.append(refusal)
                continue
            if all(system in text for system in system_texts):
                return text
            outcomes.append(text)
        best = next((outcome for outcome in outcomes if isinstance(outcome, str)), outcomes[0])
        if isinstance(best, str):
            return best
        raise best

    def apply(self, turns: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """To the turns in this shape, and no other."""
        if self.conventions.calls_apart:
            turns = [one for turn in turns for one in _calls_apart(turn)]
        messages, mark, labels = self._messages(turns), self.conventions.picture_mark, list[str]()
        for message in messages:
            if not isinstance(content := message["content"], str):
                continue
            if mark and message["role"] == "user" and (found := LABEL.findall(content)):
                pieces = filter(None, LABEL.split(content))
                message["content"] = [{"type": "image"} if one in found else _text_part(one) for one in pieces]
                labels += found
            elif self.conventions.text_in_parts:
                message["content"] = [_text_part(content)]
        text = self.render(messages, variables)
        if labels and len(between := text.split(mark)) == len(labels) + 1:
            return "".join(chain.from_iterable(zip(between, [*labels, ""], strict=True)))
        return text

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        usual = {"messages": messages, "add_generation_prompt": False, "tools": None, "documents": None}
        template = self.tokenizer.chat_template or ""
        return self.sandbox.render(template, {**self.tokenizer.named_tokens, **usual, **variables})

    def _messages(self, turns: Sequence[Message]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [{"role": turn.role, "content": turn.content} for turn in turns]
        answered: dict[str, dict[str, str]] = {}  # what the result of each call says of it
        for turn, message in zip(turns, messages, strict=True):
            if turn.reasoning and self.conventions.reasoning_in_blocks:
                text = [_text_part(turn.content)] if turn.content else []
                message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, *text]
            elif turn.reasoning or (turn.role == "assistant" and self.conventions.always_has_reasoning):
                # Templates know it by different names, and choose which turns keep it.
                message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
            for at, call in enumerate(turn.calls):
                call_id = f"functions.{call.name}:{at}" if self.conventions.ids_name_functions else short_id(call.id)
                answered[call.id] = {"tool_call_id": call_id, "name": call.name}
                as_text = self.conventions.arguments_as_text
                arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
                function = {"name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
            if result := turn.result:
                # Ollama's clients name the function, or nothing, in the place of an id.
                unknown = {"tool_call_id": short_id(result.call_id), "name": ""}
                message |= {"role": "tool", **answered.get(result.call_id, unknown)}
        return messages


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def render_chat(template: Template, turns: Sequence[Message]) -> str:
    """The prompt for the next reply, with the template's own defaults. No message can end its own turn."""
    return template.prompt(without_marks(turns, template.tokenizer.control_tokens.keys() - REASONING_TAGS), {})


def closing_token(sandbox: TemplateSandbox, tokenizer: TokenizerInfo) -> int | None:
    """The control token that the template puts after a reply. Many configs forget to list it."""
    if tokenizer.chat_template is None:
        return None
    try:
        text = Template(sandbox, tokenizer).apply([Message("user", "Hi"), Message("assistant", "END-OF-REPLY")], {})
    except TemplateError:
        return None
    tail = text.partition("END-OF-REPLY")[2].lstrip()
    spelling = max((s for s in tokenizer.control_tokens if s and tail.startswith(s)), key=len, default="")
    return tokenizer.control_tokens[spelling] if spelling else None


def short_id(call_id: str) -> str:
    """Mistral's templates take only nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _one_call_each(turns: Sequence[Message]) -> list[Message]:
    """Each call is followed by its result."""
    results, apart = [turn for turn in turns if turn.result], list[Message]()
    for turn in turns:
        for at, call in enumerate(turn.calls):
            said = [] if at else [part for part in turn.parts if not isinstance(part, ToolCall)]
            apart.append(Message("assistant", parts=[*said, call]))
            if result := next((one for one in results if one.result and one.result.call_id == call.id), None):
                results.remove(result)
                apart.append(result)
        if not turn.is_tool_turn or any(turn is one for one in results):
            apart.append(turn)
    return apart


def _calls_apart(turn: Message) -> list[Message]:
    return [Message("assistant", turn.content), turn.with_content("")] if turn.calls and turn.content else [turn]


def _as_reasoning(turn: Message) -> Message:
    """Harmony has one place for what is said before a call."""
    if not (turn.calls and turn.reasoning and turn.content):
        return turn
    return Message("assistant", parts=[Reasoning(f"{turn.reasoning}\n\n{turn.content}"), *turn.calls])


def _shapes(turns: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation as it is, then in ever plainer shapes. None of them loses any text."""
    yield turns
    if any(turn.calls[1:] for turn in turns):
        yield _one_call_each(turns)
    if (reasoned := [*map(_as_reasoning, turns)]) != list(turns):
        yield reasoned
    yield _merged(turns)
    first = 1 if turns and turns[0].role == "system" else 0
    as_user = [Message("user", turn.content) if turn.role == "system" else turn for turn in turns]
    yield _merged([*turns[:first], *_opened_by_user(as_user[first:])])
    yield _merged(_opened_by_user(as_user))


def _merged(turns: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for turn in turns:
        if merged and merged[-1].role == turn.role and not (merged[-1].is_tool_turn or turn.is_tool_turn):
            merged[-1] = Message(turn.role, f"{merged[-1].content}\n\n{turn.content}")
        else:
            merged.append(turn)
    return merged


def _opened_by_user(turns: Sequence[Message]) -> Sequence[Message]:
    return turns if turns and turns[0].role == "user" else [Message("user", ""), *turns]


def plain_stops(tokenizer: TokenizerInfo) -> tuple[str, ...]:
    return tuple(f"{tokenizer.turn_gap}{_SPEAKERS[role]}:" for role in ("user", "assistant"))


def _plain_dialogue(turns: Sequence[Message], gap: str) -> str:
    has_system = bool(turns) and turns[0].role == "system"
    lines = [f"{_SPEAKERS[turn.role]}: {turn.content}" for turn in turns[has_system:]]
    return (turns[0].content if has_system else _PLAIN_OPENING) + "\n\n" + gap.join([*lines, "Assistant:"])


def as_plain_text(tokenizer: TokenizerInfo, text: str) -> str:
    """Marked, so that a control token that it spells is read as text. It may still have reasoning in it."""
    return as_text(text, tokenizer.control_tokens.keys() - REASONING_TAGS)


def spelt_in(text: str, marks: Collection[str]) -> set[str]:
    return {mark for mark in marks if len(mark) > 1 and mark in text}


def as_text(text: str, marks: Collection[str]) -> str:
    """With each of these marks broken up, so that neither the template nor the tokenizer finds it."""
    spelt = spelt_in(text, marks)
    after_first_letter = "|".join(f"(?<={re.escape(mark[0])})(?={re.escape(mark[1:])})" for mark in spelt)
    return re.sub(after_first_letter, LITERAL_MARK, text) if spelt else text


def as_text_throughout(value: Any, marks: Collection[str]) -> Any:
    """`as_text`, for every string in a JSON value."""
    present = spelt_in("\0".join(_strings(value)), marks)  # a tokenizer may have thousands

    def plain(inner: Any) -> Any:
        if isinstance(inner, Mapping):
            return {plain(key): plain(one) for key, one in inner.items()}
        if isinstance(inner, list | tuple):
            return [*map(plain, inner)]
        return as_text(inner, present) if isinstance(inner, str) else inner

    return plain(value) if present else value


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from _strings(inner)


def without_marks(turns: Sequence[Message], marks: Collection[str]) -> list[Message]:
    """`as_text`, for every part. A system text keeps the tags of reasoning, as some models are told of them there."""
    everything = [(turn.content, turn.reasoning, [(one.name, one.arguments) for one in turn.calls]) for turn in turns]
    present = spelt_in("\0".join(_strings(everything)), marks)

    def plain(part: Part, role: str) -> Part:
        if isinstance(part, ToolCall):
            return ToolCall(part.id, as_text(part.name, present), as_text_throughout(part.arguments, present))
        if isinstance(part, Text | Reasoning | ToolResult):
            return replace(part, text=as_text(part.text, present - REASONING_TAGS if role == "system" else present))
        return part

    return [Message(turn.role, parts=[plain(part, turn.role) for part in turn.parts]) for turn in turns]
