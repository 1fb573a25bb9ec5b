"""From a transformer's last hidden states to a vector or a score, in NumPy, and so alike on every runtime."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from loadstone.engine.encoding.encoder import Tokens
from loadstone.engine.runtime import FloatArray
from loadstone.errors import LoadError
from loadstone.formats.sentence_transformers import Recipe, Step
from loadstone.formats.weights import WeightReader

_Function = Callable[[FloatArray], FloatArray]
_NORM_EPSILON = 1e-5  # PyTorch's


def sigmoid(values: FloatArray) -> FloatArray:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def unit_length(vectors: FloatArray) -> FloatArray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


_ACTIVATIONS: dict[str, _Function] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: values.clip(0),
    "GELU": lambda values: values * (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2,
    "Sigmoid": sigmoid,
    "SiLU": lambda values: values * sigmoid(values),
}
# Each takes the states that are pooled, and the position of the first of them.
_POOLINGS: dict[str, Callable[[FloatArray, int], FloatArray]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states, start: np.average(states, axis=0, weights=start + 1 + np.arange(len(states))),
}


class Head:
    """The pooling, and the steps after it."""

    def __init__(self, recipe: Recipe) -> None:
        self._poolings, self._steps = [_POOLINGS[mode] for mode in recipe.pooling], [*map(_function_of, recipe.steps)]

    def __call__(self, batch: Sequence[Tokens], states: Sequence[FloatArray]) -> FloatArray:
        pooled = [
            np.concatenate([pool(own[tokens.prompt :], tokens.prompt) for pool in self._poolings])
            for tokens, own in zip(batch, states, strict=True)
        ]
        values: FloatArray = np.stack(pooled, dtype=np.float32)
        for step in self._steps:
            try:
                values = step(values)
            except ValueError:
                raise LoadError("The sizes of its steps do not fit one another. Download the model again.") from None
        return values.astype(np.float32, copy=False)


def _function_of(step: Step) -> _Function:
    if step.weight is None:
        return unit_length
    stored = {name: info for name, info in zip(step.names, (step.weight, step.bias), strict=True) if info}
    reader = WeightReader(stored)
    weight = reader.read(step.names[0])
    if step.kind == "logit_score":
        rows = weight[list(step.tokens)].astype(np.float32)
        weight = rows[:1] - rows[1:].sum(axis=0)
    weight = weight.astype(np.float32)
    bias = reader.read(step.names[1]).astype(np.float32) if step.bias else np.float32(0)
    reader.close()

    def layer_norm(values: FloatArray) -> FloatArray:
        centred = values - values.mean(axis=-1, keepdims=True)
        return np.asarray(centred / np.sqrt(values.var(axis=-1, keepdims=True) + _NORM_EPSILON) * weight + bias)

    activation = _ACTIVATIONS[step.activation]
    return layer_norm if step.kind == "layer_norm" else lambda values: activation(values @ weight.T + bias)
