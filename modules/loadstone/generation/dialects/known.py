"""What models write that their templates do not show."""

from collections.abc import Collection
from dataclasses import replace

from loadstone.generation.dialects.dialect import NAME, WORDS, CallFormat, Dialect, Literals

_START = "<|start|>assistant"

# For templates that list the tools and never write a call, by the mark that the template or the tokenizer has.
_UNWRITTEN = (
    CallFormat(  # LFM2
        f"<|tool_call_start|>[{NAME}",
        Literals("()", "", "="),
        ending="]<|tool_call_end|>",
        head_after_call=f", {NAME}",
    ),
    CallFormat(  # Granite 3
        f'<|tool_call|>[{{"name": "{NAME}", "arguments": ',
        closing="}",
        ending="]",
        head_after_call=f', {{"name": "{NAME}", "arguments": ',
    ),
)
# For templates that never write reasoning.
UNWRITTEN_BLOCKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
}


def unwritten_format(source: str, tokens: Collection[str]) -> CallFormat | None:
    found = (form for form in _UNWRITTEN if form.marker in source or form.marker in tokens)
    return next((replace(form, is_written=False) for form in found), None)


def completed(dialect: Dialect) -> Dialect:
    """Harmony's header has its recipient before or after its channel, and the template writes only one of those."""
    if dialect.reasoning_opening != "<|channel|>analysis<|message|>":
        return dialect
    recipient, kind = f" to=functions.{NAME}", " <|constrain|>json"
    headers = [f"<|channel|>{channel}{recipient}" for channel in ("commentary", "analysis")]
    headers += [f"{recipient}<|channel|>{channel}" for channel in ("commentary", "analysis")]
    heads = [header + end + "<|message|>" for header in headers for end in (kind, WORDS)]
    # Whatever other header it has, a message's text is the answer.
    answers = [
        f"{start}<|channel|>{WORDS}{end}<|message|>"
        for start in ("", f" to={WORDS}")
        for end in ("", f"<|constrain|>{WORDS}")
    ]
    return replace(
        dialect,
        reopenings=(dialect.reasoning_opening, _START + dialect.reasoning_opening),
        other_answer_openings=tuple(answers),
        answer_closings=("<|end|>", _START),
        calls=replace(dialect.calls, other_heads=tuple(heads)),
    )
