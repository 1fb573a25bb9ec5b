"""A reply's tool calls as the transcript shows them: each after what the model thought and said before it."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from loadstone.generation.parser import Parts, split_reasoning
from loadstone.generation.tool_use import ToolUse
from loadstone.ui.fragments import fragment
from loadstone.ui.markdown import render_reply

_EXCERPT = 2000  # characters of a result. The rest is a click away


@dataclass(frozen=True)
class _Call:
    number: int
    use: ToolUse

    @property
    def arguments(self) -> list[tuple[str, str]] | str:
        """A text is shown as it is, so that a file's contents can be read before they are approved."""
        if (arguments := self.use.parsed_arguments) is None:
            return self.use.arguments
        return [
            (_legible(name), _legible(value if isinstance(value, str) and value.strip() else _as_json(value)))
            for name, value in arguments.items()
        ]

    @property
    def excerpt(self) -> str:
        return self.use.result[:_EXCERPT]


@dataclass(frozen=True)
class _Round:
    thought: Markup
    said: Markup
    call: _Call


def steps_html(text: str, uses: Sequence[ToolUse], *, is_live: bool) -> str:
    """All that comes before the reply's last round."""
    rounds = []
    for number, use in enumerate(uses):
        parts = last_round(text[: use.at], uses[max(0, number - 1) : number])
        thought, said = (Markup(render_reply(one.strip())) for one in (parts.reasoning or "", parts.answer))
        rounds.append(_Round(thought, said, _Call(number, use)))
    return fragment("calls.steps", rounds=rounds, is_live=is_live) if rounds else ""


def last_round(text: str, uses: Sequence[ToolUse]) -> Parts:
    """What the model has thought and said since its last call."""
    if not uses:
        return split_reasoning(text)
    start = uses[-1].at
    parts = Parts(None, text[start:].lstrip()) if start else split_reasoning(text)
    thought = "\n\n".join(filter(None, [parts.reasoning, uses[-1].reasoning.strip()]))
    return Parts(thought or None, parts.answer, is_open=parts.is_open or bool(thought and not parts.answer))


def _as_json(value: object) -> str:
    one_line = json.dumps(value, ensure_ascii=False)
    return one_line if len(one_line) <= 80 else json.dumps(value, ensure_ascii=False, indent=2)


def _legible(text: str) -> str:
    """What is approved must be what is seen, so characters that hide, or that reorder others, are spelt out."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cf") and letter not in "\n\t" else letter
        for letter in text
    )
