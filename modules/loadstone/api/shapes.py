"""OpenAI's reply shapes, for completions and for chat."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from loadstone.engine.messages import End, TokenScore

Json = dict[str, Any]


class Shape(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, with_logprobs: bool) -> None:
        self._with_logprobs = with_logprobs

    def choice(self, index: int, text: str, scores: Sequence[TokenScore], reason: str | None, part: str) -> Json:
        """`part` is "whole", or for a stream "first" or "next"."""
        logprobs = self._logprobs(scores) if self._with_logprobs and (scores or part == "whole") else None
        return {"index": index, **self._text(text, part), "logprobs": logprobs, "finish_reason": reason}

    @abstractmethod
    def _text(self, text: str, part: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, scores: Sequence[TokenScore]) -> Json: ...


class CompletionShape(Shape):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, part: str) -> Json:
        return {"text": text}

    def _logprobs(self, scores: Sequence[TokenScore]) -> Json:
        return {
            "tokens": [_label(score.piece) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_alternatives(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }


class ChatShape(Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, part: str) -> Json:
        if part == "next":
            return {"delta": {"content": text} if text else {}}
        return {"message" if part == "whole" else "delta": {"role": "assistant", "content": text}}

    def _logprobs(self, scores: Sequence[TokenScore]) -> Json:
        def entry(piece: bytes, logprob: float | None) -> Json:
            return {"token": _label(piece), "logprob": logprob, "bytes": list(piece)}

        return {
            "content": [
                entry(score.piece, score.logprob) | {"top_logprobs": [entry(*other) for other in score.alternatives]}
                for score in scores
            ]
        }


def usage(ends: Sequence[End], copies: int) -> Json:
    """Each prompt counts once, however many `copies` of a reply were asked for."""
    prompt, reply = sum(end.prompt_tokens for end in ends[::copies]), sum(end.reply_tokens for end in ends)
    right = sum(end.guessed_right for end in ends)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": reply,
        "total_tokens": prompt + reply,
        "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in ends[::copies])},
        "completion_tokens_details": {
            "accepted_prediction_tokens": right,
            "rejected_prediction_tokens": sum(end.guessed_tokens for end in ends) - right,
        },
    }


def _alternatives(score: TokenScore) -> dict[str, float] | None:
    if score.logprob is None:
        return None
    labelled: dict[str, float] = {}
    for piece, logprob in (*score.alternatives, (score.piece, score.logprob)):  # the chosen token is always there
        labelled.setdefault(_label(piece), logprob)
    return labelled


def _label(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
