"""Every packed layout, from files to the neutral form and on to GGUF blocks and the kernels' layout."""

from functools import partial

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.formats.checkpoint import describe_checkpoint
from loadstone.formats.gguf_blocks import block_kind, to_blocks
from loadstone.formats.packed.bits import pack, unpack
from loadstone.formats.packed.claims import Claim
from loadstone.formats.packed.layer import Grid
from loadstone.formats.packed.reading import read_codes, read_grid
from loadstone.formats.packed.standard import standard_codes, standard_grid
from loadstone.formats.weights import WeightReader, list_tensors
from tests.support import packing

ANY_BITS, ANY_GROUP = [2, 3, 4, 8], [16, 32, 64, 96, 128, 10**6]
# The writer, what its config says, its bits, its group sizes, and whether it can hold act-order.
LAYOUTS = {
    "gptq": (packing.gptq, {}, ANY_BITS, [8, *ANY_GROUP], True),
    "gptq_v2": (partial(packing.gptq, zero_format="v2"), {"checkpoint_format": "gptq_v2"}, ANY_BITS, ANY_GROUP, True),
    "gptqmodel": (
        partial(packing.gptq, zero_format="gptqmodel"),
        {"meta": {"quantizer": ["gptqmodel:1"]}},
        ANY_BITS,
        ANY_GROUP,
        True,
    ),
    "no g_idx": (packing.gptq_without_index, {"quant_method": "gptq"}, ANY_BITS, [16, 32, 64, 128, 10**6], False),
    "oldest": (packing.oldest_gptq, {}, ANY_BITS, [10**6], False),
    "gemm": (packing.gemm, {}, [4], [32, 64, 10**6], False),
    "gemv": (packing.gemv, {}, [4], [32, 64, 10**6], False),
    "gemv_fast": (packing.gemv_fast, {}, [4], [32, 64, 10**6], False),
    "compressed": (packing.compressed, {}, [4, 8], [32, 64, 10**6], True),
}


def random_layer(draw, widths=ANY_BITS, sizes=ANY_GROUP, act_order=True):
    random = np.random.default_rng(draw(st.integers(0, 999)))
    outputs, inputs = draw(st.sampled_from([32, 96])), draw(st.sampled_from([64, 192, 320]))
    bits, size = draw(st.sampled_from(widths)), draw(st.sampled_from(sizes))
    groups = np.arange(inputs) // size
    groups = random.permutation(groups) if act_order and draw(st.booleans()) else groups
    shape = outputs, groups.max() + 1
    zeros = np.full(shape, 2 ** (bits - 1)) if draw(st.booleans()) else random.integers(0, 2**bits, shape)
    scales = random.uniform(0.001, 0.1, shape).astype(np.float16)
    return packing.Layer(bits, random.integers(0, 2**bits, (outputs, inputs)), scales, zeros, groups)


@pytest.mark.parametrize(
    ("bits", "first_words"),
    [(2, "E4E4E4E4"), (3, "88FAC688 C688FAC6 FAC688FA"), (4, "76543210 FEDCBA98"), (8, "03020100 07060504")],
)
def test_the_words_that_autogptq_packs(bits, first_words):
    codes = (np.arange(32) % 2**bits).astype(np.uint8)[None]
    assert " ".join(f"{word:08X}" for word in pack(codes, bits).view(np.uint32)[0]).startswith(first_words)


@given(st.sampled_from(ANY_BITS), st.integers(1, 4), st.integers(0, 999))
def test_pack_and_unpack(bits, runs, seed):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (3, 32 * runs), np.uint8)
    assert (pack(codes, bits) == packing.words(codes, bits)).all()
    assert (unpack(packing.words(codes, bits), bits) == codes).all()


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=40)
@given(data=st.data())
def test_a_layout_is_told_from_its_tensors_read_exactly_and_rewritten(tmp_path, name, data):
    write, said, *choices = LAYOUTS[name]
    layer = random_layer(data.draw, *choices)
    path = packing.save({f"m.{suffix}": values for suffix, values in write(layer).items()}, tmp_path / "m.safetensors")
    tensors = list_tensors([path])
    checkpoint = describe_checkpoint({"hidden_size": len(layer.groups)}, tensors, [Claim("config.json", said)])
    (found,), reader = checkpoint.packed.values(), WeightReader(tensors)
    codes, grid = read_codes(found, reader), read_grid(found, reader)
    assert (found.bits, checkpoint.plain) == (layer.bits, {})
    assert (grid.weights(codes) == layer.weights).all()

    wanted = packing.gemm(layer) if found.layout.method == "awq" else packing.gptq(layer, "v2")
    rewritten = standard_grid(found, grid) | {"qweight": standard_codes(found, codes)}
    assert rewritten.keys() == wanted.keys()
    assert all((rewritten[suffix] == wanted[suffix]).all() for suffix in wanted)


@settings(max_examples=200)
@given(st.data())
def test_gguf_blocks_keep_the_weights_whenever_they_claim_to(data):
    layer = random_layer(data.draw)
    grid = Grid(layer.bits, layer.scales.astype(np.float32), layer.zeros.astype(np.float32), layer.groups)
    kind, kept = block_kind(grid)
    blocks = to_blocks(layer.codes.astype(np.uint8), grid, kind, kept).reshape(len(layer.codes), -1)
    error = np.abs(gguf.dequantize(blocks, kind) - layer.weights).max()
    aligned = all(len(set(block)) == 1 for block in layer.groups.reshape(-1, 32))
    assert kept == (aligned and (layer.bits < 8 or (layer.zeros == 128).all()))
    allowed = np.abs(layer.weights).max() / 200 if not kept else 1.5 / 2048 if kind.name == "Q4_1" else 0
    assert error <= allowed
