"""OpenAI's reply shapes, for completions and for chat."""

import json
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from loadstone.api.errors import openai_error
from loadstone.api.openai.bodies import SampledBody, StreamOptions
from loadstone.api.wire import Choice, Json, Wire, count_scores, joined_pieces, to_json
from loadstone.engine.events import End, TokenScore, Waiting
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import CallPiece, ParsedDelta

_DONE = "data: [DONE]\n\n"


class _OpenAiWire(Wire):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: SampledBody, with_logprobs: bool) -> None:
        self._options, self._copies = body.stream_options or StreamOptions(), body.n or 1
        self._with_logprobs = with_logprobs
        self._common = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time())}

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._whole(choice.found), "logprobs": self._scored(choice.scores, always=True)}
            | {"finish_reason": _reason(choice)}
            for index, choice in enumerate(self.choices)
        ]
        return self._head(self.whole_object) | {"choices": choices} | self._counts()

    def waiting(self, event: Waiting) -> list[str]:
        """Only if asked for: a simple client may take every line for JSON."""
        comment = f": queue_position {event.place}" if event.place else f": prompt_read {event.read:.2f}"
        return [f"{comment}\n\n"] if self._options.include_progress else []

    def part(self, index: int, found: ParsedDelta) -> list[str]:
        return [*self._start(index), self._chunk(index, found, None)]

    def end(self, index: int) -> list[str]:
        return [*self._start(index), self._chunk(index, ParsedDelta(), _reason(self.choices[index]))]

    def closing(self) -> list[str]:
        return [self._line({"choices": []} | self._counts()), _DONE] if self._options.include_usage else [_DONE]

    def failure(self, error: LoadstoneError) -> list[str]:
        return [f"data: {json.dumps(openai_error(error))}\n\n", _DONE]

    def _head(self, kind: str) -> Json:
        return self._common | {"model": self.model, "system_fingerprint": self.fingerprint, "object": kind}

    def _start(self, index: int) -> list[str]:
        """What goes before a choice's first chunk."""
        return []

    def _chunk(self, index: int, found: ParsedDelta, reason: str | None) -> str:
        choice = {
            "index": index,
            **self._delta(index, found),
            "logprobs": self._scored(found.scores),
            "finish_reason": reason,
        }
        return self._line({"choices": [choice]}, count_scores(found.scores))

    def _line(self, data: Json, scores: int = 0) -> str:
        return f"data: {to_json(self._head(self.chunk_object) | data, scores)}\n\n"

    def _scored(self, scores: Sequence[TokenScore], *, always: bool = False) -> Json | None:
        return self._logprobs(scores) if self._with_logprobs and (scores or always) else None

    def _counts(self) -> Json:
        ends = [choice.ended for choice in self.choices]
        return {"usage": _usage(ends, self._copies), "timings": timings(ends[0])}

    @abstractmethod
    def _whole(self, found: ParsedDelta) -> Json: ...

    @abstractmethod
    def _delta(self, index: int, found: ParsedDelta) -> Json: ...

    @abstractmethod
    def _logprobs(self, scores: Sequence[TokenScore]) -> Json: ...


class CompletionWire(_OpenAiWire):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _whole(self, found: ParsedDelta) -> Json:
        return {"text": found.answer}

    def _delta(self, index: int, found: ParsedDelta) -> Json:
        return {"text": found.answer}

    def _logprobs(self, scores: Sequence[TokenScore]) -> Json:
        return {
            "tokens": [_label(score.piece) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_alternatives(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }


class ChatWire(_OpenAiWire):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: SampledBody, with_logprobs: bool) -> None:
        super().__init__(body, with_logprobs)
        self._begun: dict[int, list[str]] = {}  # the ids of the calls of each choice that has started

    def _start(self, index: int) -> list[str]:
        """It is not sent sooner, as clients take the first chunk for the first token."""
        if index in self._begun:
            return []
        self._begun[index] = []
        choice = {"index": index, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return [self._line({"choices": [choice]})]

    def _whole(self, found: ParsedDelta) -> Json:
        calls = [_call(CallPiece.whole(call)) for call in found.calls]
        return {"message": {"role": "assistant", "content": None if calls else ""} | _message(found, calls)}

    def _delta(self, index: int, found: ParsedDelta) -> Json:
        begun, calls = self._begun[index], []
        for piece in joined_pieces(found.pieces):
            is_new = piece.id not in begun[-1:]
            begun += [piece.id] if is_new else []
            calls.append(
                {"index": len(begun) - 1} | (_call(piece) if is_new else {"function": {"arguments": piece.arguments}})
            )
        return {"delta": _message(found, calls)}

    def _logprobs(self, scores: Sequence[TokenScore]) -> Json:
        return {"content": logprob_entries(scores)}


def logprob_entries(scores: Sequence[TokenScore]) -> list[Json]:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": _label(piece), "logprob": logprob, "bytes": list(piece)}

    return [
        entry(score.piece, score.logprob) | {"top_logprobs": [entry(*other) for other in score.alternatives]}
        for score in scores
    ]


def timings(end: End) -> Json:
    """As llama-server gives them. Front ends show its speeds beside a reply."""
    read, seconds = end.prompt_tokens - end.cached_tokens, end.first_token_seconds
    return {
        "cache_n": end.cached_tokens,
        "prompt_n": read,
        "prompt_ms": 1000 * seconds,
        "prompt_per_second": read / seconds if seconds > 0 else 0.0,
        "predicted_n": end.reply_tokens,
        "predicted_ms": 1000 * end.reply_seconds,
        "predicted_per_second": end.tokens_per_second or 0.0,
    }


def _call(piece: CallPiece) -> Json:
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}


def _message(found: ParsedDelta, calls: list[Json]) -> Json:
    parts = {"content": found.answer, "reasoning_content": found.reasoning, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def _reason(choice: Choice) -> str:
    return "tool_calls" if choice.ends_in_calls else choice.ended.reason


def _usage(ends: Sequence[End], copies: int) -> Json:
    """Each prompt counts once, however many `copies` of a reply were asked for."""
    prompt, reply = sum(end.prompt_tokens for end in ends[::copies]), sum(end.reply_tokens for end in ends)
    right = sum(end.guessed_right for end in ends)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": reply,
        "total_tokens": prompt + reply,
        "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in ends[::copies])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(end.reasoning_tokens for end in ends),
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
