"""A soft prompt among a model's embeddings: what lies near each vector, and where it would lie in another model."""

from dataclasses import dataclass

import numpy as np

from loadstone.errors import LoadstoneError
from loadstone.softprompts.soft_prompt import FloatArray, SoftPrompt
from loadstone.tasks import Report
from loadstone.training.embeddings import Table, TableSource, chunks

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
    table = Table(source)
    prompt.check_fits(source.model, table.hidden_size)
    directions, norms = _unit(prompt.prompt_embeds), []
    cosines, tokens = np.empty((len(directions), 0), np.float32), np.empty((len(directions), 0), np.intp)
    for chunk in chunks(np.fromiter(table.pieces, np.intp)):
        rows = table.rows(chunk)
        norms.append(np.linalg.norm(rows, axis=1))
        cosines = np.hstack([cosines, directions @ _unit(rows).T])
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


def moved_rows(
    prompt: SoftPrompt, origin: TableSource, destination: TableSource, report: Report
) -> tuple[FloatArray, int]:
    """The rows under the linear map that best takes the tokens of one model to the same tokens of the other.
    Also, how many tokens those are."""
    report("Reading both models' embeddings", None)
    source, target = Table(origin), Table(destination)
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
        rows = _with_ones(source.rows(chunk[:, 0]))
        inner += rows.T @ rows
        cross += rows.T @ target.rows(chunk[:, 1])
    inner[range(source.hidden_size), range(source.hidden_size)] += _RIDGE * inner.diagonal()[:-1].mean()
    moved = _with_ones(prompt.prompt_embeds) @ np.linalg.solve(inner, cross)
    return moved.astype(np.float32), len(pairs)


def _with_ones(rows: FloatArray) -> FloatArray:
    return np.hstack([rows, np.ones((len(rows), 1), np.float32)])


def _unit(rows: FloatArray) -> FloatArray:
    unit: FloatArray = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
    return unit


def _label(piece: bytes) -> str:
    text = piece.decode(errors="backslashreplace").replace(" ", "·")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
