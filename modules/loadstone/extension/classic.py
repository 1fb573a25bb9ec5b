"""text-generation-webui's hooks: which of them run here, how they are called, and the `state` that they are shown."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loadstone.engine.request import Request
from loadstone.engine.sampling import SAMPLING_RANGES, Sampling
from loadstone.extension import Message
from loadstone.extension.enabled import Enabled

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


@dataclass(frozen=True)
class Ask:
    """What those hooks can change of a reply before it starts."""

    base: Request
    earlier: Sequence[Message] = ()  # all but the message that is being answered
    user: str = "You"
    speaker: str = "Assistant"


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


def state_of(ask: Ask, context_length: int) -> State:
    sampling, rows = ask.base.sampling, list[list[str]]()
    for message in ask.earlier:
        if message.role == "user":
            rows.append([message.content, ""])
        elif message.role == "assistant" and rows and not rows[-1][1]:
            rows[-1][1] = message.content
        elif message.role == "assistant":
            rows.append(["" if rows else _GREETING, message.content])
    visible = [["" if asked == _GREETING else asked, answer] for asked, answer in rows]
    return {
        **{name: getattr(sampling, name) for name in SAMPLING_RANGES},
        **dict.fromkeys(_SYSTEM_KEYS, "\n\n".join(one.content for one in ask.earlier if one.role == "system")),
        "do_sample": True, "seed": -1 if sampling.seed is None else sampling.seed,
        "max_new_tokens": context_length if ask.base.max_tokens is None else ask.base.max_tokens,
        "truncation_length": context_length, "mode": "chat-instruct", "stream": True, "greeting": "",
        "name1": ask.user, "name2": ask.speaker, "character_menu": ask.speaker, "custom_stopping_strings": "",
        "history": {"internal": rows, "visible": visible, "metadata": {}},
    }  # fmt: skip


def modify(one: Enabled, name: str, ask: Ask, state: State) -> tuple[Ask, State]:
    """Calls history_modifier or state_modifier. It gets a copy, so that a failure leaves nothing half changed."""
    hook, given = getattr(one.module, name), copy.deepcopy(state)
    new = given | {"history": hook(given["history"])} if name == "history_modifier" else hook(given)
    if not isinstance(new, dict) or not isinstance(new.get("history"), dict):
        raise TypeError(f"it must return the {name.removesuffix('_modifier')} that it was given")
    changed = {key: new[key] for key in state if key in new and new[key] != state[key]}
    if unheeded := sorted(changed.keys() - _HEEDED):
        one.note(f"Its changes to these parts of the state have no effect here: {', '.join(unheeded)}.")
    return replace(ask, base=_request(ask.base, changed), earlier=_earlier(ask.earlier, changed)), state | new


def _request(base: Request, changed: State) -> Request:
    values = vars(base.sampling) | {name: changed[name] for name in SAMPLING_RANGES if name in changed}
    values |= {} if changed.get("do_sample", True) else {"temperature": 0}
    if "seed" in changed:
        values["seed"] = None if int(changed["seed"]) < 0 else int(changed["seed"])
    most = int(changed["max_new_tokens"]) if "max_new_tokens" in changed else base.max_tokens
    return replace(base, sampling=Sampling.of(values), max_tokens=most)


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
