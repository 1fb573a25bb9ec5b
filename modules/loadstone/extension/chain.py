"""The extensions' hooks as one reply meets them, in the order in which they were enabled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loadstone.errors import LoadstoneError
from loadstone.extension import Message, Reply
from loadstone.extension.classic import REPLY_HOOKS, State, call_string_hook, hook_of, keeping_parts, modify, state_of
from loadstone.extension.enabled import Enabled
from loadstone.extension.script import Script
from loadstone.extension.tools import Tool
from loadstone.files import whole_text
from loadstone.models.model import Model

if TYPE_CHECKING:
    from loadstone.generation.request import GenerationRequest


class Chain:
    """A hook that fails changes nothing. `notes` says so, and the reply goes on."""

    def __init__(self, enabled: Sequence[Enabled], tools: Mapping[str, Tool], model: Model, is_chat: bool) -> None:
        self.notes: list[str] = []
        self._enabled, self.model, self._is_chat = enabled, model, is_chat
        # Who is asking is noted now, as some hooks run later, on other threads.
        self._replies = {one.name: Reply(model.name, is_chat) for one in enabled}
        self.tools = {
            name: tool.for_user(self._replies[tool.owner.name].user)
            for name, tool in tools.items()
            if is_chat and tool.owner in enabled
        }
        self._state: State = {}

    @property
    def changes_output(self) -> bool:
        return any(changes_output(one) for one in self._enabled)

    @property
    def changes_input(self) -> bool:
        classic = ("chat_input_modifier", "input_modifier")
        return any(one.api.hooks.input or any(hook_of(one, name) for name in classic) for one in self._on())

    @property
    def changes_earlier_turns(self) -> bool:
        classic = ("history_modifier", "state_modifier")
        typed = any(one.api.hooks.messages or one.api.hooks.prompt for one in self._on())
        return typed or any(hook_of(one, name) for one in self._on() for name in classic)

    def review(self, request: "GenerationRequest") -> "GenerationRequest":
        """Before any other hook."""
        if any(hook_of(one, name) for one in self._on() for name in REPLY_HOOKS):
            self._state = state_of(request, self.model.sampling(**request.sampling), self.model.runtime.context_length)
        for name in ("history_modifier", "state_modifier") if self._is_chat else ("state_modifier",):
            for one in self._on(name):
                with self._trying(one, name):
                    request, self._state = modify(one, name, request, self._state)
        return request

    def input(self, text: str) -> tuple[str, str]:
        """What the model reads of a new message, and what is shown of it."""
        shown = text
        for one in self._on("chat_input_modifier") if self._is_chat else ():
            with self._trying(one, "chat_input_modifier"):
                text, shown = map(_text, one.module.chat_input_modifier(text, shown, self._state))
        return self._through(text, "input", "input_modifier"), shown

    def messages(self, messages: list[Message]) -> list[Message]:
        for one in self._on():
            with self._trying(one, "its messages hook"):
                changed = messages
                for hook in one.api.hooks.messages:
                    changed = keeping_parts(_messages(hook(list(changed), self._replies[one.name])), changed)
                messages = changed
        return messages

    def reply_prefix(self) -> str:
        """Words that the model carries on from, and that are not shown."""
        name = "bot_prefix_modifier"
        return self._through("", None, name) if self._local(lambda one: hook_of(one, name), name) else ""

    def prompt(self, text: str) -> str:
        if self._is_chat and not self._local(lambda one: one.api.hooks.prompt, "prompt hook"):
            return text  # that server builds the prompt
        return self._through(text, "prompt", None)

    def pass_over_text(self) -> None:
        def has(one: Enabled) -> object:
            return one.api.hooks.input or one.api.hooks.prompt or hook_of(one, "input_modifier")

        self._pass_over(has, "text hook", "the prompt was given as token ids")

    def scripts(self) -> tuple[Script, ...]:
        """Those whose logits hooks the model's process is to run."""
        if not self._local(lambda one: one.api.hooks.logits, "logits hook"):
            return ()
        return tuple(replace(one.script, model_name=self.model.name) for one in self._on() if one.api.hooks.logits)

    def scripts_failed(self, failures: Sequence[tuple[str, str]]) -> None:
        for name, why in failures:
            self.notes += [one.switch_off("its logits hook", why) for one in self._enabled if one.name == name]

    def run_tool(self, name: str, arguments: object) -> str:
        """A mistake in the call is its result, so that the model can try again."""
        if (tool := self.tools.get(name)) is None or not tool.owner.is_on:
            return f"Error: there is no function named {name}."
        try:
            return whole_text(tool.run(arguments))
        except LoadstoneError as error:
            self.notes += [] if tool.owner.is_on else [str(error)]
            return f"Error: {error}"

    def output(self, text: str) -> str:
        return self._through(text, "output", "output_modifier")

    def _pass_over(self, has: Callable[[Enabled], object], hook: str, why: str) -> None:
        new = (f"The {hook} of the extension {one.name} was not run: {why}." for one in self._on() if has(one))
        self.notes += [note for note in new if note not in self.notes]

    def _local(self, has: Callable[[Enabled], object], hook: str) -> bool:
        if not (is_local := self.model.capabilities.tokenizer and self.model.capabilities.logits):
            self._pass_over(has, hook, "the model is on another server")
        return is_local

    def _through(self, text: str, typed: str | None, classic: str | None) -> str:
        for one in self._on():
            with self._trying(one, f"its {typed} hook"):
                changed = text
                for hook in getattr(one.api.hooks, typed) if typed else ():
                    changed = _text(hook(changed, self._replies[one.name]))
                text = changed
            if classic and one.is_on and (hook := hook_of(one, classic)):
                with self._trying(one, classic):
                    text = _text(call_string_hook(hook, text, self._state, self._is_chat))
        return text

    def _on(self, classic: str | None = None) -> Iterator[Enabled]:
        return (one for one in self._enabled if one.is_on and (classic is None or hook_of(one, classic)))

    @contextmanager
    def _trying(self, one: Enabled, place: str) -> Iterator[None]:
        try:
            with one.guarded(place):
                yield
        except LoadstoneError as error:
            self.notes.append(str(error))


def changes_output(one: Enabled) -> bool:
    return one.is_on and bool(one.api.hooks.output or hook_of(one, "output_modifier"))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it must return text, not {type(value).__name__}")
    return whole_text(value)


def _messages(value: Any) -> list[Message]:
    if not (value and all(isinstance(one, Message) and one.role in ("system", "user", "assistant") for one in value)):
        raise TypeError("it must return a list of one Message or more")
    return [one.with_content(_text(one.content)) for one in value]
