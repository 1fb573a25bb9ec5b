"""text-generation-webui's hooks: which of them run here, how they are called, and the `state` that they are shown."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loadstone.engine.sampling import SAMPLING_RANGES, Sampling
from loadstone.extension import Message
from loadstone.extension.enabled import Enabled

if TYPE_CHECKING:
    from loadstone.generation.request import GenerationRequest

State = dict[str, Any]

REPLY_HOOKS = (
    "history_modifier", "state_modifier", "chat_input_modifier", "input_modifier", "bot_prefix_modifier",
    "output_modifier",
)  # fmt: skip
PAGE_HOOKS = ("ui", "custom_css", "custom_js")
UNSUPPORTED = (
    "custom_generate_chat_prompt", "custom_generate_reply", "tokenizer_modifier", "logits_processor_modifier",
    "custom_tokenized_length", "input_hijack",
)  # fmt: skip
_GREETING = "<|BEGIN-VISIBLE-CHAT|>"
_SYSTEM_KEYS = ("context", "custom_system_message")
_HEEDED = {*SAMPLING_RANGES, *_SYSTEM_KEYS, "seed", "max_new_tokens", "do_sample", "history"}


def hook_of(one: Enabled, name: str) -> Callable[..., Any] | None:
    hook = getattr(one.module, name, None)
    own = one.api.hooks  # a script of our own kind may happen to use one of these names
    is_typed = any(hook is other for other in (*own.input, *own.prompt, *own.output, *own.panels))
    return hook if callable(hook) and not is_typed else None


def call_string_hook(hook: Callable[..., Any], text: str, state: State, is_chat: bool) -> Any:
    """The hooks of 2023 take the text alone."""
    names = list(inspect.signature(hook).parameters)
    options = {"is_chat": is_chat} if "is_chat" in names else {}
    return hook(text, *[state] * (len(names) - len(options) == 2), **options)


def state_of(request: "GenerationRequest", sampling: Sampling, context_length: int) -> State:
    earlier, rows = _split(request)[0], list[list[str]]()
    for message in earlier:
        if message.role == "user":
            rows.append([message.content, ""])
        elif message.role == "assistant" and rows and not rows[-1][1]:
            rows[-1][1] = message.content
        elif message.role == "assistant":
            rows.append(["" if rows else _GREETING, message.content])
    visible = [["" if asked == _GREETING else asked, answer] for asked, answer in rows]
    return {
        **{name: getattr(sampling, name) for name in SAMPLING_RANGES},
        **dict.fromkeys(_SYSTEM_KEYS, "\n\n".join(one.content for one in earlier if one.role == "system")),
        "do_sample": True, "seed": -1 if sampling.seed is None else sampling.seed,
        "max_new_tokens": context_length if request.max_tokens is None else request.max_tokens,
        "truncation_length": context_length, "mode": "chat-instruct", "stream": True, "greeting": "",
        "name1": request.user, "name2": request.speaker, "character_menu": request.speaker,
        "custom_stopping_strings": "", "history": {"internal": rows, "visible": visible, "metadata": {}},
    }  # fmt: skip


def modify(one: Enabled, name: str, request: "GenerationRequest", state: State) -> tuple["GenerationRequest", State]:
    """Calls history_modifier or state_modifier. It gets a copy, so that a failure leaves nothing half changed."""
    hook, given = getattr(one.module, name), copy.deepcopy(state)
    new = given | {"history": hook(given["history"])} if name == "history_modifier" else hook(given)
    if not isinstance(new, dict) or not isinstance(new.get("history"), dict):
        raise TypeError(f"it must return the {name.removesuffix('_modifier')} that it was given")
    changed = {key: new[key] for key in state if key in new and new[key] != state[key]}
    if unheeded := sorted(changed.keys() - _HEEDED):
        one.note(f"Its changes to these parts of the state have no effect here: {', '.join(unheeded)}.")
    sampling = {name: changed[name] for name in SAMPLING_RANGES if name in changed}
    sampling |= {} if changed.get("do_sample", True) else {"temperature": 0}
    if "seed" in changed:
        sampling["seed"] = None if int(changed["seed"]) < 0 else int(changed["seed"])
    Sampling.of(sampling)  # a value that is out of range is this extension's fault
    most = int(changed["max_new_tokens"]) if "max_new_tokens" in changed else request.max_tokens
    if most is not None and most < 0:
        raise ValueError("max_new_tokens must be 0 or more")
    earlier, last = _split(request)
    messages = None if request.messages is None else [*keeping_parts(_earlier(earlier, changed), earlier), *last]
    return replace(request, messages=messages, sampling={**request.sampling, **sampling}, max_tokens=most), state | new


def keeping_parts(new: Sequence[Message], old: Sequence[Message]) -> list[Message]:
    """A hook that writes the same turns anew, as plain text, has changed only their text."""
    if [one.role for one in new] != [one.role for one in old]:
        return list(new)
    return [one if one.is_tool_turn else was.with_content(one.content) for one, was in zip(new, old, strict=True)]


def _split(request: "GenerationRequest") -> tuple[Sequence[Message], Sequence[Message]]:
    """The earlier messages, and the one that is being answered, if there is one."""
    messages = request.messages or ()
    return (messages[:-1], messages[-1:]) if messages and messages[-1].role == "user" else (messages, ())


def _earlier(earlier: Sequence[Message], changed: State) -> list[Message]:
    messages = list(earlier)
    if "history" in changed:
        messages = [one for one in earlier if one.role == "system"]
        for asked, answer, *_ in changed["history"]["internal"]:
            messages += [Message("user", str(asked))] if asked and asked != _GREETING else []
            messages += [Message("assistant", str(answer))] if answer else []
    if texts := [str(changed[key]) for key in _SYSTEM_KEYS if key in changed]:
        system = "\n\n".join(dict.fromkeys(texts))
        messages = [Message("system", system)] * bool(system.strip()) + [m for m in messages if m.role != "system"]
    return messages
