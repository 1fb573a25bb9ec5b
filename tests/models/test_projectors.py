"""Which mmproj file goes with which GGUF, in folders laid out as their publishers do."""

import gguf
import numpy as np
import pytest

from loadstone.models.catalog.scan import Catalog
from tests.support.models import finish_gguf, write_gguf


def write_projector(path, width=128, sees=True):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", sees)
    writer.add_uint32("clip.vision.projection_dim", width)
    writer.add_tensor("v.patch_embd.weight", np.zeros((4, 4), np.float32))
    finish_gguf(writer, path)


@pytest.mark.parametrize(
    ("projectors", "wanted"),
    [
        (
            {"mmproj-F32.gguf": 128, "mmproj-BF16.gguf": 128, "mmproj-F16.gguf": 128},
            {"Tiny-2B-Q4_K_M.gguf": "mmproj-F16.gguf", "Tiny-2B-UD-IQ2_M.gguf": "mmproj-F16.gguf"},
        ),
        ({"mmproj-F16.gguf": 128}, {"Q8_0/Tiny-2B-Q8_0.gguf": "mmproj-F16.gguf"}),
        (
            {"mmproj-org_tiny-f16.gguf": 128, "Other.mmproj-Q8_0.gguf": 128},
            {
                "org_Tiny-Q4_0.gguf": "mmproj-org_tiny-f16.gguf",
                "other.Q4_0.gguf": "Other.mmproj-Q8_0.gguf",
                "third.gguf": None,
            },
        ),
        ({"mmproj-model-f16.gguf": 128}, {"one.gguf": None, "two.gguf": None}),
        ({"mmproj-tiny.gguf": 256}, {"tiny.gguf": None}),
    ],
)
def test_pairs(tmp_path, projectors, wanted):
    for name in wanted:
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        write_gguf(tmp_path / "repo" / name)
    for name, width in projectors.items():
        write_projector(tmp_path / "repo" / name, width)
    entries = [entry for entry in Catalog((tmp_path,)).scan() if not entry.problem]
    assert {entry.name.removeprefix("repo/"): entry.projector and entry.projector.name for entry in entries} == wanted
    assert [entry.sees for entry in entries] == [bool(entry.projector) for entry in entries]


def test_one_for_sound_alone_gives_no_sight(tmp_path):
    write_gguf(tmp_path / "tiny.gguf")
    write_projector(tmp_path / "mmproj-tiny.gguf", sees=False)
    assert not any(entry.sees for entry in Catalog((tmp_path,)).scan())
