"""A soft prompt among a model's embeddings: what lies near each vector, and where it would lie in another model."""

from dataclasses import dataclass

import numpy as np

from loadstone.errors import LoadstoneError
from loadstone.softprompts.soft_prompt import FloatArray, SoftPrompt
from loadstone.tasks import Report
from loadstone.training.embeddings import EmbeddingTable, TableSource, chunks

_NEAREST = 5
_FEWEST_SHARED = 100
_RIDGE = 1e-4  # of the mean eigenvalue: enough to keep the solution stable, and too little to bend it


@dataclass(frozen=True)
class Vector:
    norm: float
    nearest: tuple[tuple[str, float], ...]  # token, cosine


@dataclass(frozen=True)
class Inspection:
    vectors: tuple[Vector, ...]
    token_norm: float  # the median


def inspect(prompt: SoftPrompt, source: TableSource, report: Report) -> Inspection:
    report("Reading the model's embeddings", None)
    table = EmbeddingTable(source)
    prompt.check_shallow("inspect. Compare shows what it does")
    prompt.check_fits(source.model, table.hidden_size)
    directions, norms = _unit(prompt.prompt_embeds), []
    cosines, tokens = np.empty((len(directions), 0), np.float32), np.empty((len(directions), 0), np.intp)
    for chunk in chunks(np.fromiter(table.pieces, np.intp)):
        embeds = table.embed(chunk)
        norms.append(np.linalg.norm(embeds, axis=1))
        cosines = np.hstack([cosines, directions @ _unit(embeds).T])
        tokens = np.hstack([tokens, np.broadcast_to(chunk, (len(directions), len(chunk)))])
        best = np.argsort(-cosines, axis=1, kind="stable")[:, :_NEAREST]
        cosines, tokens = np.take_along_axis(cosines, best, 1), np.take_along_axis(tokens, best, 1)
    vectors = (
        Vector(float(norm), tuple((_label(table.pieces[t]), float(c)) for t, c in zip(own, near, strict=True)))
        for norm, own, near in zip(
            np.linalg.norm(prompt.prompt_embeds.astype(np.float64), axis=1), tokens, cosines, strict=True
        )
    )
    return Inspection(tuple(vectors), float(np.median(np.concatenate(norms))))


def move_prompt_embeds(
    prompt: SoftPrompt, origin: TableSource, destination: TableSource, report: Report
) -> tuple[FloatArray, int]:
    """Map a soft prompt by the linear fit between two models' shared tokens. Also returns how many they share."""
    report("Reading both models' embeddings", None)
    source, target = EmbeddingTable(origin), EmbeddingTable(destination)
    prompt.check_shallow("move. Train one for the other model")
    prompt.check_fits(origin.model, source.hidden_size)
    there = {piece: token for token, piece in target.pieces.items()}
    pairs = np.array([(token, there[piece]) for token, piece in source.pieces.items() if piece in there], np.intp)
    if len(pairs) < max(_FEWEST_SHARED, source.hidden_size):
        raise LoadstoneError(
            f"{origin.model} and {destination.model} share {len(pairs):,} tokens, which is too few to move a soft "
            "prompt by. Train a new one."
        )
    inner, cross = np.zeros((source.hidden_size + 1,) * 2), np.zeros((source.hidden_size + 1, target.hidden_size))
    for done, chunk in enumerate(parts := list(chunks(pairs))):
        report("Matching the shared tokens", done / len(parts))
        embeds = _with_ones(source.embed(chunk[:, 0]))
        inner += embeds.T @ embeds
        cross += embeds.T @ target.embed(chunk[:, 1])
    inner[range(source.hidden_size), range(source.hidden_size)] += _RIDGE * inner.diagonal()[:-1].mean()
    moved = _with_ones(prompt.prompt_embeds) @ np.linalg.solve(inner, cross)
    return moved.astype(np.float32), len(pairs)


def _with_ones(embeds: FloatArray) -> FloatArray:
    return np.hstack([embeds, np.ones((len(embeds), 1), np.float32)])


def _unit(embeds: FloatArray) -> FloatArray:
    unit: FloatArray = embeds / np.linalg.norm(embeds, axis=1, keepdims=True).clip(1e-12)
    return unit


def _label(piece: bytes) -> str:
    text = piece.decode(errors="backslashreplace").replace(" ", "·")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
