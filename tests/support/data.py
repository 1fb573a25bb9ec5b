"""The checked-in test data, and what other libraries computed from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parents[1] / "data"
CHECKPOINTS = DATA / "checkpoints"
TINY_LLAMA = CHECKPOINTS / "llama-fp16"
TOKENS = np.random.default_rng(0).integers(3, 512, 150).tolist()  # more than one step's worth
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
_OUTSIDE = DATA.parents[2] / "shared" / "outside"


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def expected(name):
    return read_json(CHECKPOINTS / name / "expected.json")


def outside(name):
    """A file that other people made, which is not part of the repository."""
    if not (_OUTSIDE / name).exists():
        pytest.skip(f"needs ../shared/outside/{name}")
    return _OUTSIDE / name


def copy_model(target, source=TINY_LLAMA, **config):
    shutil.copytree(source, target)
    if config:
        edit_json(target / "config.json", **config)
    return target


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def mean_difference(first, second):
    assert len(first) == len(second) > 0
    return float(np.abs(np.array(first) - np.array(second)).mean())
