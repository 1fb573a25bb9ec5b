"""Experts in RAM, and the rest of each layer on a GPU."""

import re
from contextlib import closing
from dataclasses import replace

import pytest

from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.units import GIB
from tests.support.described import MACHINES, machine
from tests.support.described_gguf import llama_cpp_log, write_gemma4, write_glm_flash, write_qwen3_moe
from tests.support.planning import described_state, plan_on

EXPERTS = 3 * 128 * 768 * 2048 * 18 // 32  # the bytes of one of Qwen3 30B-A3B's layers


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    with closing(described_state(tmp_path_factory.mktemp("experts"))) as shared:
        models = shared.settings.model_dirs[0]
        write_qwen3_moe(models / "30B.gguf")
        write_qwen3_moe(models / "all-used.gguf", used=128)
        write_glm_flash(models / "flash.gguf")
        write_gemma4(models / "dense.gguf")
        yield lambda hardware, name="30B.gguf", **options: plan_on(shared, hardware, name, **options)


def test_as_few_experts_as_will_do_go_to_ram_and_every_layer_to_the_gpu(on):
    route = on(machine(32, 12), context_length=8192)
    config, gpu, ram = route.runtime_config, route.memory.at(0), route.memory.at("cpu")
    assert (config.gpu_layers, config.device) == (-1, "12 GB card and CPU")
    assert 0 <= gpu.spare < EXPERTS
    assert (ram.experts, ram.cache) == (config.n_cpu_moe * EXPERTS, 0)
    assert ram.holds == f"the experts of layers 1 to {config.n_cpu_moe}, embeddings"
    assert gpu.holds == "layers 1 to 48, some without experts, head"
    assert f"The experts of {config.n_cpu_moe} layers are in RAM" in route.notes[0]


def test_they_stay_with_their_layers_where_moving_them_gains_nothing(on):
    assert on(machine(32, 24)).runtime_config.n_cpu_moe == 0
    small_mac = replace(MACHINES["Apple"], gpus=(replace(MACHINES["Apple"].gpus[0], free_memory=12 * GIB),))
    for route in (on(small_mac), on(machine(32, 12), "all-used.gguf"), on(machine(32, 12), cpu_moe="off")):
        assert (route.runtime_config.n_cpu_moe, 0 < route.runtime_config.gpu_layers < 48) == (0, True)


def test_layers_go_too_when_the_experts_are_not_enough(on):
    route = on(machine(32, 2), "flash.gguf", gpu_memory="1")
    assert (route.runtime_config.n_cpu_moe, 0 < route.runtime_config.gpu_layers < 48) == (48, True)
    assert route.memory.overdrawn is None


def test_two_cards_are_both_filled_first(on):
    route = on(machine(32, 8, 8), context_length=8192)
    assert (sum(route.runtime_config.gpu_split), route.memory.overdrawn) == (49, None)
    assert all(route.memory.at(card).spare < 1.1 * EXPERTS for card in (0, 1))


def test_the_options_say_how_many(on):
    everything = on(machine(32, 24), cpu_moe=True)
    assert (everything.runtime_config.n_cpu_moe, everything.memory.at("cpu").experts) == (48, 48 * EXPERTS)
    assert everything.memory.at(0).holds == "layers 1 to 48 without their experts, head"
    assert on(machine(32, 24), n_cpu_moe=5).memory.at("cpu").experts == 5 * EXPERTS
    assert on(machine(32, 12), gpu_layers=-1).memory.overdrawn is None
    with pytest.raises(NoRoomError, match="Raise n_cpu_moe"):
        on(machine(32, 12), gpu_layers=-1, n_cpu_moe=1)


@pytest.mark.parametrize(
    ("hardware", "name", "options", "note"),
    [
        (machine(32), "30B.gguf", {"cpu_moe": "on"}, "cpu_moe has no effect, as no GPU is used."),
        (machine(32, 12), "dense.gguf", {"n_cpu_moe": 3}, "n_cpu_moe has no effect, as dense.gguf has no experts."),
        (machine(32, 24), "30B.gguf", {"cpu_moe": "on", "n_cpu_moe": 0}, "cpu_moe has no effect, as n_cpu_moe is set."),
    ],
)
def test_an_option_with_no_effect_is_named(on, hardware, name, options, note):
    route = on(hardware, name, **options)
    assert (route.runtime_config.n_cpu_moe, note in route.notes) == (0, True)


def test_a_longer_context_moves_few_more_experts(on):
    shortest, default = on(machine(32, 12), context_length=4096), on(machine(32, 12))
    assert default.runtime_config.n_cpu_moe == shortest.runtime_config.n_cpu_moe + 48 // 10
    assert default.memory.context_length >= 16384


def test_llama_cpp_keeps_just_the_planned_tensors_in_ram(on):
    config = on(machine(32, 24), "flash.gguf", n_cpu_moe=3, context_length=256).runtime_config
    moved = re.findall(r"tensor (\S+) \(.*overridden to CPU", log := llama_cpp_log(config))
    # The first layer is dense. Layers 10 to 29 only begin with the same digits, and shared experts serve every token.
    assert {*moved} == {f"blk.{layer}.ffn_{part}_exps.weight" for layer in (1, 2) for part in ("gate", "up", "down")}
    assert ("overridden to CPU_REPACK" in log) == ("CPU_REPACK model buffer" in log)  # the fast kernels still serve
