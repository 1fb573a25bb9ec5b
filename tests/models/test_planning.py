"""What goes where, on machines that are only described."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.errors import LoadError, LoadstoneError
from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.models.memory.budget import parse_sizes
from loadstone.models.memory.streaming import parse_percent
from loadstone.runtimes.placement import Percentages
from loadstone.settings import Limits, Settings
from loadstone.shared import SharedState
from loadstone.units import GIB, MIB
from tests.support.data import CHECKPOINTS
from tests.support.described import MACHINES, SHAPES, machine, write_described
from tests.support.planning import plan

PARAMETERS = {"1B": 1_235_814_400, "3B": 3_212_749_824, "8B": 8_030_261_248, "70B": 70_553_706_496}  # as Meta's


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    home = tmp_path_factory.mktemp("described")
    for size in SHAPES:
        write_described(home / "models" / size, size)
    folders = (home / name for name in ("softprompts", "extensions", "data", "loras"))
    shared = SharedState(Settings((home / "models", CHECKPOINTS), *folders, Limits(repack_cache_bytes=500 * GIB)))

    def planned(hardware, name, loader="auto", *, unavailable=None, reaches=True, **options):
        hardware = MACHINES[hardware] if isinstance(hardware, str) else hardware
        return plan(shared, name, loader, options=options, hardware=hardware,
                    ggml_reaches_gpu=reaches and bool(hardware.gpus), unavailable=unavailable or {})  # fmt: skip

    yield planned
    shared.close()
    assert not (home / "data" / "cache").exists()  # planning writes nothing


def places(route):
    return [share.place for share in route.memory.shares if share.weights > GIB or share.holds.startswith("layer")]


@pytest.mark.parametrize(
    ("hardware", "size", "summary", "where"),
    [
        ("no GPU", "1B", "llama.cpp, repacked", ["cpu"]),
        ("no GPU", "3B", "llama.cpp, repacked", ["cpu"]),
        ("no GPU", "8B", "llama.cpp, repacked and rounded to 8 bits", ["cpu"]),
        ("no GPU", "70B", "FlexGen's policy", ["cpu", "disk"]),
        ("8 GB", "1B", "llama.cpp, repacked", [0]),
        ("8 GB", "8B", "llama.cpp, repacked", [0, "cpu"]),
        ("8 GB", "70B", "FlexGen's policy", [0, "cpu", "disk"]),
        ("24 GB", "8B", "llama.cpp, repacked", [0]),
        ("24 GB", "70B", "llama.cpp, repacked and rounded to 8 bits", [0, "cpu"]),
        ("two cards", "8B", "llama.cpp, repacked", [1]),
        ("two cards", "70B", "llama.cpp, repacked and rounded to 8 bits", [0, 1, "cpu"]),
        ("Apple", "8B", "llama.cpp, repacked", [0]),
        ("Apple", "70B", "FlexGen's policy", [0, "disk"]),
    ],
)
def test_auto_takes_the_fastest_plan_that_fits(on, hardware, size, summary, where):
    route = on(hardware, size)
    assert route.summary.startswith(summary)
    assert ("rounded" in route.summary) == ("rounded" in summary) == any("makes it fit" in n for n in route.notes)
    assert [place for place in places(route) if place != "cpu" or "cpu" in where] == where
    assert ("read from disk" in route.reason) == ("disk" in where)
    assert route.memory.overdrawn is None


@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("hardware", MACHINES)
@pytest.mark.parametrize(("loader", "options"), [("fp16", {"disk": True}), ("flexgen", {})])
def test_every_weight_has_one_place_within_free_memory(on, hardware, size, loader, options):
    route, described = on(hardware, size, loader, **options), MACHINES[hardware]
    assert sum(share.weights for share in route.memory.shares) == 2 * PARAMETERS[size]
    on_cards = [route.memory.at(index).total for index in range(len(described.gpus))]
    in_ram = route.memory.at("cpu").total + route.memory.program
    if hardware == "Apple":
        assert on_cards[0] <= described.gpus[0].free_memory
        assert on_cards[0] + in_ram < described.free_memory
    else:
        assert all(used <= gpu.free_memory - 512 * MIB for used, gpu in zip(on_cards, described.gpus, strict=True))
        assert in_ram < described.free_memory


def test_the_cache_follows_the_context_and_the_context_the_memory(on):
    def cache(route):
        return sum(share.cache for share in route.memory.shares)

    assert cache(on("24 GB", "8B", "fp16", context_length=8192)) == GIB  # 128 KiB a token
    assert cache(on("24 GB", "8B", "llama.cpp", context_length=32768)) == 4 * GIB
    tight = on(machine(64), "8B", cpu_memory="15.4GiB")
    assert (tight.memory.context_length, "rounded" in tight.summary) == (3072, False)
    assert "3,072 tokens, not 32,768" in tight.notes[0]


def test_precision_is_lowered_no_further_than_needed_and_not_against_a_wish(on):
    assert "4 bits" in on(machine(10), "8B").summary
    assert on("no GPU", "8B", precision="keep").summary.startswith("FlexGen")
    assert on("no GPU", "8B", disk=True).summary.startswith("FlexGen")
    assert "bitsandbytes to 8-bit" in on(machine(16), "8B", unavailable={"ggml": "Not here."}).summary
    with pytest.raises(LoadError, match="is not rounded again"):
        on("no GPU", "llama-awq-gemm", precision="8bit")


def test_auto_takes_whichever_runtime_reaches_the_card(on):
    assert "without GPU support" in on("24 GB", "8B", reaches=False).reason
    too_large = on("8 GB", "8B", reaches=False)
    assert (too_large.runtime, too_large.notes[0][:18]) == ("ggml", "It runs on the CPU")
    with pytest.raises(LoadError, match="cannot run on a GPU"):
        on("24 GB", "8B", "llama.cpp", reaches=False, gpu_layers=2)


def test_llama_cpp_is_told_each_cards_layers(on):
    assert on("two cards", "8B").runtime_config.gpu_split == (0, 33)
    route = on("two cards", "8B", gpu_memory="10 10")
    assert (route.runtime_config.gpu_layers, sum(route.runtime_config.gpu_split)) == (-1, 33)
    assert all(0 < route.memory.at(card).total <= 10 * GIB for card in (0, 1))
    assert on("24 GB", "8B", gpu_layers=5).memory.at(0).holds == "layers 29 to 32, head"


def test_a_file_larger_than_memory_stays_mapped(on):
    route = on("no GPU", "70B", "llama.cpp")
    assert (route.runtime_config.from_disk, route.runtime_config.copy_weights, places(route)) == (
        True,
        False,
        ["cpu", "disk"],
    )
    assert "read from disk" in route.notes[-1]


def test_torch_spreads_only_when_asked_and_in_whole_blocks(on):
    with pytest.raises(NoRoomError, match=r"needs 1\d(\.\d)? GiB on the 8 GB card.*auto_devices"):
        on("8 GB", "8B", "fp16")
    blocks = on("8 GB", "8B", "fp16", auto_devices=True).runtime_config.placement.blocks
    assert (len(blocks), set(blocks), [*blocks]) == (32, {0, "cpu"}, sorted(blocks, key=str))
    assert on("24 GB", "8B", "fp16", gpu_layers=10).runtime_config.placement.blocks == (0,) * 10 + ("cpu",) * 22
    capped = on("two cards", "8B", "fp16", gpu_memory=["3500MiB", 10], cpu_memory=2, disk=True)
    assert [*dict.fromkeys(capped.runtime_config.placement.blocks)] == [1, 0, "cpu", "disk"]
    assert [share.room for share in capped.memory.shares[:3]] == [3500 * MIB, 10 * GIB, 2 * GIB]
    assert "is not used" in on("two cards", "1B", "fp16", gpu_memory=10).notes[0]
    assert "no effect" in on("no GPU", "1B", "fp16", gpu_memory=10).notes[0]


def test_8_bit_blocks_in_ram_are_counted_as_floats(on):
    route = on("8 GB", "8B", "8bit", auto_devices=True)
    assert route.memory.at("cpu").weights == route.runtime_config.placement.blocks.count("cpu") * 218_112_000 * 2
    assert "in RAM, as float16" in route.notes[-1]


def test_deepspeed_offloads_only_as_far_as_needed(on):
    zeros = [
        on(*case, "deepspeed").runtime_config.zero for case in (("two cards", "3B"), ("8 GB", "8B"), ("24 GB", "70B"))
    ]
    assert [(zero.ranks, zero.offload) for zero in zeros] == [(2, "none"), (1, "cpu"), (1, "nvme")]


@pytest.mark.parametrize(
    ("hardware", "loader", "options", "words"),
    [
        ("no GPU", "fp16", {"cpu_memory": "2", "disk": True}, "cpu_memory allows 2 GiB.*one block"),
        ("no GPU", "flexgen", {"cpu_memory": "2"}, "cpu_memory allows 2 GiB.*least"),
        ("no GPU", "auto", {"cpu_memory": "1"}, "cpu_memory allows 1 GiB"),
        ("8 GB", "fp16", {"gpu_memory": "2"}, "gpu_memory allows 2 GiB"),
        ("8 GB", "fp16", {"gpu_memory": "2 2"}, "2 sizes, and this machine has 1 GPU"),
        ("8 GB", "flexgen", {"percent": "100 0 100 0 100 0"}, "on the 8 GB card.*Lower percent"),
        ("8 GB", "deepspeed", {"ranks": 2}, "a GPU of its own"),
        (machine(8, disk=3), "flexgen", {"compress_weight": True, "percent": "0 0 0 0 0 0"}, "offload files need"),
        (machine(64, disk=3), "deepspeed", {"offload": "nvme"}, "offload files need 15 GiB"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(on, hardware, loader, options, words):
    with pytest.raises(LoadError, match=words):
        on(hardware, "8B", loader, **options)


def test_with_no_gpu_its_shares_go_to_ram(on):
    route = on("no GPU", "1B", "flexgen", percent=[20, 30, 100, 0, 100, 0])
    assert route.summary.endswith("percent 0 50 0 100 0 100")
    assert route.notes == ("No GPU is used, so its shares go to RAM.",)


def test_auto_leaves_a_card_alone_that_pytorch_cannot_use(on):
    card = replace(MACHINES["24 GB"].gpus[0], torch_problem="It is too old.")
    old = replace(MACHINES["24 GB"], gpus=(card,))
    assert on(old, "8B", reaches=False).runtime == "ggml"
    assert on(old, "8B").memory.at(0).weights > 10 * GIB  # llama.cpp can use it all the same
    route = on(old, "8B", "fp16")
    assert (route.runtime_config.device, route.notes[0]) == ("cpu", "It is too old.")
    with pytest.raises(LoadError, match="It is too old"):
        on(old, "8B", "fp16", device="gpu")
    mixed = on(replace(old, gpus=(card, *MACHINES["24 GB"].gpus)), "8B", "fp16")
    assert (mixed.memory.at(0).total, mixed.runtime_config.placement.main) == (0, 1)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [("10", [10 * GIB]), (" 10GiB  3500MiB", [10 * GIB, 3500 * MIB]), ("7.5 gib; 2g", [15 * GIB // 2, 2 * GIB]),
     ("10, 12", [10 * GIB, 12 * GIB]), ("10GiB,12GiB", [10 * GIB, 12 * GIB]), ("2GB", [2 * 10**9])],
)  # fmt: skip
def test_sizes(text, sizes):
    assert parse_sizes("cap", text) == sizes


@pytest.mark.parametrize("text", ["", "-1", "7,5", "ten", "10 XB", "1e9", "nan", "True"])
def test_a_bad_size(text):
    with pytest.raises(LoadstoneError, match="Write a size like"):
        parse_sizes("cap", text)


@pytest.mark.parametrize(
    ("text", "words"),
    [("60 60 100 0 100 0", "60% of the weights"), ("0 0 50 51 100 0", "of the cache"), ("0 0 0 0 50 50", "one place"),
     ("0 100", "six"), ("0 -1 0 0 0 0", "six"), ("0.5 0 0 0 0 0", "six")],
)  # fmt: skip
def test_bad_percentages(text, words):
    with pytest.raises(LoadstoneError, match=words):
        parse_percent(text)


@given(st.text("0123456789 ,.;%GMiBb-²", max_size=20))
def test_any_text_gives_a_value_or_a_refusal(text):
    for parse in (parse_percent, lambda text: parse_sizes("cap", text)):
        try:
            assert parse(text)
        except LoadstoneError:
            continue


def test_a_block_is_split_by_flexgens_midpoints():
    assert Percentages(30, 30).split([[10, 50, 20, 20]]) == [["disk", "disk", "gpu", "gpu"]]


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 1000), min_size=1, max_size=9), st.integers(1, 40), st.integers(0, 100), st.integers(0, 100)
)
def test_the_whole_keeps_to_the_percentages_within_one_tensor(sizes, layers, first, second):
    gpu, cpu = min(first, second), abs(first - second)
    tiers = Percentages(gpu, cpu).split([sizes] * layers)
    for tier, share in (("gpu", gpu), ("cpu", cpu), ("disk", 100 - gpu - cpu)):
        found = sum(size for own in tiers for size, at in zip(sizes, own, strict=True) if at == tier)
        assert abs(found - sum(sizes) * layers * share / 100) <= max(sizes) * bool(share)
