"""From a conversation to the text that a model expects."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loadstone.engine.tokenizers.base import LITERAL_MARK, REASONING_TAGS, TokenizerInfo
from loadstone.generation.sandbox import TemplateError, TemplateRefusalError, TemplateSandbox
from loadstone.message import Message

# For models with no template.
_SPEAKERS = {"system": "System", "user": "User", "assistant": "Assistant"}
_PLAIN_OPENING = "The following is a conversation between a user and a helpful assistant."
_THINKING_SWITCH = re.compile(r"\{%[^%]{0,200}?(?<![\w.'\"<])(enable_thinking|thinking)(?![\w'\">])")


def thinking_switch(tokenizer: TokenizerInfo) -> str | None:
    """The name of the template's variable that turns reasoning on and off."""
    names = _THINKING_SWITCH.findall(template := tokenizer.chat_template or "")
    if "enable_thinking" in names:
        return "enable_thinking"
    return "thinking" if names and re.search(r"(if|not|and|or) thinking\b", template) else None


def render_chat(
    sandbox: TemplateSandbox, tokenizer: TokenizerInfo, turns: Sequence[Message], thinking: bool | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
) -> str:  # fmt: skip
    """The prompt for the next reply. A template that refuses the turns, or drops system text, gets them reshaped."""
    turns = _with_literal_control_tokens(tokenizer, turns)  # so that no message can end its own turn
    if tokenizer.chat_template is None:
        return _plain_dialogue(turns, tokenizer.turn_gap)
    system_texts = [turn.content.strip() for turn in turns if turn.role == "system"]
    outcomes: list[str | TemplateRefusalError] = []
    switches: dict[str, Any] = {name: thinking} if thinking is not None and (name := thinking_switch(tokenizer)) else {}
    if tools:
        switches["tools"] = _as_plain_json(tokenizer, [{"type": "function", "function": tool} for tool in tools])
    for shape in _shapes(turns):
        try:
            text = _apply(sandbox, tokenizer, shape, {"add_generation_prompt": True, **switches})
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


def closing_token(sandbox: TemplateSandbox, tokenizer: TokenizerInfo) -> int | None:
    """The control token that the template puts after a reply. Many configs forget to list it."""
    if tokenizer.chat_template is None:
        return None
    try:
        text = _apply(sandbox, tokenizer, [Message("user", "Hi"), Message("assistant", "END-OF-REPLY")], {})
    except TemplateError:
        return None
    tail = text.partition("END-OF-REPLY")[2].lstrip()
    spelling = max((s for s in tokenizer.control_tokens if s and tail.startswith(s)), key=len, default="")
    return tokenizer.control_tokens[spelling] if spelling else None


def _apply(
    sandbox: TemplateSandbox, tokenizer: TokenizerInfo, turns: Sequence[Message], switches: Mapping[str, Any]
) -> str:
    variables = {
        **tokenizer.named_tokens,
        "messages": _messages(tokenizer, turns),
        "add_generation_prompt": False,
        "tools": None,
        "documents": None,
        **switches,
    }
    return sandbox.render(tokenizer.chat_template or "", variables)


def _messages(tokenizer: TokenizerInfo, turns: Sequence[Message]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": turn.role, "content": turn.content} for turn in turns]
    names: dict[str, str] = {}
    for turn, message in zip(turns, messages, strict=True):
        if turn.calls:
            names |= {call.id: call.name for call in turn.calls}
            functions = [(call.id, {"name": call.name, "arguments": call.arguments}) for call in turn.calls]
            calls = [{"id": _short_id(id_), "type": "function", "function": one} for id_, one in functions]
            message["tool_calls"] = _as_plain_json(tokenizer, calls)
        elif turn.result:
            name = as_plain_text(tokenizer, names.get(turn.result.call_id, ""))
            message |= {"role": "tool", "tool_call_id": _short_id(turn.result.call_id), "name": name}
    return messages


def _short_id(call_id: str) -> str:
    """Mistral's templates take only nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _as_plain_json(tokenizer: TokenizerInfo, value: object) -> Any:
    return json.loads(as_plain_text(tokenizer, json.dumps(value, ensure_ascii=False)))


def _one_call_each(turns: Sequence[Message]) -> list[Message]:
    """Each call is followed by its result."""
    results, apart = [turn for turn in turns if turn.result], list[Message]()
    for turn in turns:
        for at, call in enumerate(turn.calls):
            apart.append(Message("assistant", "" if at else turn.content, [call]))
            if result := next((one for one in results if one.result and one.result.call_id == call.id), None):
                results.remove(result)
                apart.append(result)
        if not turn.is_tool_turn or any(turn is one for one in results):
            apart.append(turn)
    return apart


def _shapes(turns: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation as it is, then in ever plainer shapes. None of them loses any text."""
    yield turns
    if any(turn.calls[1:] for turn in turns):
        yield _one_call_each(turns)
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
    """Marked, so that a control token that it spells is read as text."""
    return _with_literal_control_tokens(tokenizer, [Message("user", text)])[0].content


def _with_literal_control_tokens(tokenizer: TokenizerInfo, turns: Sequence[Message]) -> list[Message]:
    everything = "\n".join(turn.content for turn in turns)
    spelled = [s for s in tokenizer.control_tokens if len(s) > 1 and s in everything and s not in REASONING_TAGS]
    if not spelled:
        return list(turns)
    after_first_letter = re.compile("|".join(f"(?<={re.escape(s[0])})(?={re.escape(s[1:])})" for s in spelled))
    return [turn.with_content(after_first_letter.sub(LITERAL_MARK, turn.content)) for turn in turns]
