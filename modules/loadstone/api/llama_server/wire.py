"""llama-server's reply shapes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from loadstone.api.errors import openai_error
from loadstone.api.llama_server.bodies import NativeBody
from loadstone.api.openai.wire import logprob_entries, timings
from loadstone.api.wire import Json, Wire, count_scores, to_json
from loadstone.engine.events import TokenScore
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import ParsedDelta


class NativeWire(Wire):
    def __init__(self, body: NativeBody) -> None:
        self._body = body

    def whole(self) -> Json | list[Json]:
        replies = [self._ended(index, one.found.answer, one.scores) for index, one in enumerate(self.choices)]
        return replies if replies[1:] else replies[0]

    def part(self, index: int, found: ParsedDelta) -> list[str]:
        return [f"data: {to_json(self._content(index, found.answer, found.scores), count_scores(found.scores))}\n\n"]

    def end(self, index: int) -> list[str]:
        return [f"data: {to_json(self._ended(index, '', ()), 0)}\n\n"]

    def failure(self, error: LoadstoneError) -> list[str]:
        return [f"data: {json.dumps(openai_error(error))}\n\n"]

    def _content(self, index: int, text: str, scores: Sequence[TokenScore]) -> Json:
        if self._body.return_tokens and not all(score.ids for score in scores):
            raise LoadstoneError("A model on another server gives no token ids. Leave `return_tokens` out.")
        tokens = [score.ids[0] for score in scores] if self._body.return_tokens else []
        scored = {"completion_probabilities": _probabilities(scores)} if self._body.n_probs and scores else {}
        return {"index": index, "content": text, "tokens": tokens, "stop": False, **scored}

    def _ended(self, index: int, text: str, scores: Sequence[TokenScore]) -> Json:
        choice = self.choices[index]
        end, prompt = choice.ended, choice.generation.prompt
        why = "limit" if end.reason == "length" else "word" if end.stop_string else "eos"
        most = prompt.request.max_tokens
        filled_context = end.reason == "length" and end.reply_tokens != most
        settings = asdict(prompt.request.sampling) | {"seed": end.seed, "n_predict": -1 if most is None else most}
        reply = self._content(index, text, scores) | {
            "model": self.model, "stop": True, "stop_type": why, "stopping_word": end.stop_string or "",
            "tokens_predicted": end.reply_tokens, "tokens_evaluated": end.prompt_tokens,
            "tokens_cached": end.cached_tokens, "truncated": filled_context, "timings": timings(end),
            "has_new_line": "\n" in choice.found.answer, "prompt": prompt.text, "generation_settings": settings,
        }  # fmt: skip
        if not (paths := self._body.response_fields):
            return reply
        return {path: value for path in paths if (value := _value_at(path, reply)) is not None}


def _probabilities(scores: Sequence[TokenScore]) -> list[Json]:
    entries = logprob_entries(scores)
    for entry, score in zip(entries, scores, strict=True):
        for one, token in zip([entry, *entry["top_logprobs"]], score.ids, strict=False):
            one["id"] = token
    return entries


def _value_at(path: str, value: Any) -> Any:
    """Such as at `timings/prompt_n`."""
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
