"""The options that a run gets where none is given. They are stored with it, so a resumed run keeps them."""

import math
from collections.abc import Mapping
from typing import Any

from loadstone.training.document.text import Document
from loadstone.training.options import Method, TrainingOptions

_DISTILLING_STEPS, _REHEARSAL = 120, 2
_SLOTS, _MOST_SLOTS, _CHARACTERS_IN_A_SLOT = 64, 1024, 40  # that is about ten tokens
_DOCUMENT_BATCH, _DOCUMENT_REHEARSAL = 8, 3
_VISITS = 24  # samples of each statement
_SETTLING_STEPS = 40  # for what does not grow with the document: how to reply, and when not to quote


def default_options(method: Method, document: Document | None, given: Mapping[str, Any]) -> dict[str, Any]:
    if document is None:
        steps = _DISTILLING_STEPS if method == "system prompt" else TrainingOptions.steps
        return {"steps": steps, "vectors": TrainingOptions.vectors, "rehearsal": _REHEARSAL}
    slots = _SLOTS * math.ceil(len(document.text) / _CHARACTERS_IN_A_SLOT / _SLOTS)
    steps = math.ceil(_VISITS * len(document.statements) / given.get("batch_size", _DOCUMENT_BATCH))
    return {
        "kind": "deep",
        "vectors": min(slots, _MOST_SLOTS),
        "steps": _SETTLING_STEPS + steps,
        "batch_size": _DOCUMENT_BATCH,
        "rehearsal": _DOCUMENT_REHEARSAL,
    }
