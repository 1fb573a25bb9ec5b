"""One window's losses, in the model's process. Logits exist for a few positions at a time."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.prefix_check import PrefixWriter
from loadstone.engine.runtime import FloatArray, Runtime, Span
from loadstone.engine.soft_input import SoftInput, Steered
from loadstone.engine.steering import Steering
from loadstone.errors import LoadstoneError
from loadstone.files import writing_to

_POSITIONS_AT_ONCE = 64
_LEAST_LOGPROB = -1e4  # float16 holds it, and its chance is 0
KEPT_TYPE = np.dtype(np.float16)  # its rounding adds about 1e-7 to a KL


@dataclass(frozen=True)
class ReferenceLogprobs:
    """The reference's log-probabilities for one window, on disk, so that two models are never in memory at once."""

    path: Path
    vocab_size: int
    is_being_written: bool


@dataclass(frozen=True)
class Scores:
    losses: list[float]
    divergences: list[float]
    agreements: list[bool]


def score_window(
    tokens: list[int], skip: int, prompt_embeds: SoftInput | None, kept: ReferenceLogprobs | None, runtime: Runtime
) -> Scores:
    step = min(runtime.facts.step_tokens, _POSITIONS_AT_ONCE)
    before = 0 if prompt_embeds is None else len(prompt_embeds)
    scores = Scores([], [], [])
    with ExitStack() as stack:
        stack.callback(runtime.truncate, 0, 0)
        file = kept and stack.enter_context(kept.path.open("wb" if kept.is_being_written else "rb"))
        if isinstance(prompt_embeds, Steered):
            (steering := Steering(runtime)).check(0)
            stack.callback(steering.use, None)
            steering.use(prompt_embeds.vector)
            prompt_embeds = prompt_embeds.front
        if isinstance(prompt_embeds, KvPrefix):
            PrefixWriter(runtime).write(0, prompt_embeds)
        elif prompt_embeds is not None:
            for at in range(0, before, step):
                runtime.run([Span(0, at, prompt_embeds[at : at + step], 0)])
        for at in range(0, len(tokens) - 1, step):
            end = min(at + step, len(tokens) - 1)
            wanted = max(0, end - max(at, skip))
            (logits,) = runtime.run([Span(0, before + at, tokens[at:end], wanted)])
            if not wanted:
                continue
            if not np.isfinite(logits.max(axis=1)).all():
                raise LoadstoneError("The model's scores are not numbers. If it overflows in fp16, use bf16 or fp32.")
            own = _normalized(logits)
            scores.losses.extend((-own[np.arange(wanted), tokens[end - wanted + 1 : end + 1]]).tolist())
            if kept and file and kept.is_being_written:
                with writing_to(kept.path.parents[1], "--disk-cache-dir"):
                    file.write(own.astype(KEPT_TYPE).data)
            elif kept and file:
                stored = np.frombuffer(file.read(wanted * kept.vocab_size * KEPT_TYPE.itemsize), KEPT_TYPE)
                _compare(own, stored.reshape(wanted, kept.vocab_size).astype(np.float32), scores)
    return scores


def _compare(own: FloatArray, stored: FloatArray, scores: Scores) -> None:
    vocab_size = min(own.shape[1], stored.shape[1])  # copies of one model pad their tables differently
    own, reference = _normalized(own[:, :vocab_size]), _normalized(stored[:, :vocab_size])
    scores.divergences.extend((np.exp(reference) * (reference - own)).sum(axis=1).tolist())
    # Rounding may have tied the reference's two best.
    scores.agreements.extend((reference[np.arange(len(own)), own.argmax(axis=1)] == reference.max(axis=1)).tolist())


def _normalized(logits: FloatArray) -> FloatArray:
    shifted = np.maximum(logits - logits.max(axis=1, keepdims=True), _LEAST_LOGPROB)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return np.asarray(shifted)
