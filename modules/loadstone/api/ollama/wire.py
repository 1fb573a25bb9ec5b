"""Ollama's reply shapes."""

import json
import time
from datetime import UTC, datetime

from loadstone.api.errors import ollama_error
from loadstone.api.wire import Json, Wire
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import ParsedDelta


class OllamaWire(Wire):
    media_type = "application/x-ndjson"

    def __init__(self, *, is_chat: bool) -> None:
        self._is_chat, self._started = is_chat, time.perf_counter()

    def whole(self) -> Json:
        return self.shaped(self.choices[0].found) | self._figures()

    def part(self, index: int, found: ParsedDelta) -> list[str]:
        """A call comes whole, as its arguments are an object here."""
        is_empty = not (found.reasoning or found.answer or found.calls)
        return [] if is_empty else [json.dumps(self.shaped(found) | {"done": False}) + "\n"]

    def end(self, index: int) -> list[str]:
        return [json.dumps(self.shaped(ParsedDelta()) | self._figures()) + "\n"]

    def failure(self, error: LoadstoneError) -> list[str]:
        return [json.dumps(ollama_error(error)) + "\n"]

    def shaped(self, found: ParsedDelta) -> Json:
        common = {"model": self.model, "created_at": stamp(time.time())}
        thinking = {"thinking": found.reasoning} if found.reasoning else {}
        if not self._is_chat:
            return common | {"response": found.answer} | thinking
        calls = [{"id": one.id, "function": {"name": one.name, "arguments": one.arguments}} for one in found.calls]
        message = {"role": "assistant", "content": found.answer, **thinking, **({"tool_calls": calls} if calls else {})}
        return {**common, "message": message}

    def _figures(self) -> Json:
        end, total = self.choices[0].ended, time.perf_counter() - self._started
        seconds = {"total": total, "prompt_eval": end.first_token_seconds, "eval": end.reply_seconds}
        seconds["load"] = max(0, total - end.first_token_seconds - end.reply_seconds)
        counts = {"prompt_eval_count": end.prompt_tokens, "eval_count": end.reply_tokens}
        durations = {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}
        return {"done": True, "done_reason": end.reason, **counts, **durations}


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
