"""How long a context a model gets, what clients are told of it, and how they get a longer one."""

from contextlib import closing

import pytest

from loadstone.people import Person, acting_as
from tests.support.data import copy_model
from tests.support.described import machine, write_described
from tests.support.planning import described_state, plan_on


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    with closing(described_state(tmp_path_factory.mktemp("contexts"))) as shared:
        for size in ("1B", "8B"):
            write_described(shared.settings.model_dirs[0] / size, size)
        yield lambda hardware, loader, name="8B", **options: plan_on(shared, hardware, name, loader, **options)


def gpu_weights(route):
    return route.memory.at(0).weights


@pytest.mark.parametrize("loader", ["llama.cpp", "fp16", "flexgen"])
def test_the_default_is_the_longest_that_costs_no_gpu_layer(on, loader):
    assert on(machine(64, 24), loader).memory.context_length == 32768
    for card in (12, 18):
        options = {"auto_devices": True} if loader == "fp16" else {}
        default = on(hardware := machine(64, card), loader, **options)
        length = default.memory.context_length
        shortest, longer = (on(hardware, loader, context_length=one, **options) for one in (4096, length + 1024))
        assert gpu_weights(longer) < gpu_weights(shortest) == gpu_weights(default)
        assert f"The context is {length:,} tokens, not 32,768, to save memory." in default.notes
    assert length > 8192


def test_past_8192_tokens_it_takes_at_most_a_quarter_of_the_ram_that_is_left(on):
    def ram(size, **options):
        return on(machine(size), "llama.cpp", **options).memory

    assert (ram(64).context_length, ram(19).context_length) == (32768, 8192)
    left, length = ram(26, context_length=4096).at("cpu").spare, ram(26).context_length
    assert ram(26).at("cpu").spare == pytest.approx(left * 3 / 4, rel=0.005)  # long steps take a little of what is left
    assert left * 3 / 4 > ram(26, context_length=length + 1024).at("cpu").spare


def test_a_draft_models_cache_costs_no_gpu_layer_either(on):
    route = on(machine(64, 22), "llama.cpp", draft_model="1B")
    assert (route.runtime_config.gpu_layers, route.draft.gpu_layers) == (-1, -1)
    assert 8192 < route.draft.context_length <= route.memory.context_length


@pytest.fixture
def long_llama(shared):
    """Made for more than the default."""
    copy_model(shared.settings.model_dirs[0] / "long", max_position_embeddings=40000)
    return shared.catalog.get("long")


def test_only_an_administrators_wish_loads_a_longer_context_and_it_is_not_remembered(shared, long_llama):
    def length_after(wanted):
        shared.selection.widen("long", wanted)
        assert shared.selection.context_lengths.of([long_llama]) == [shared.models.current.runtime.context_length]
        return shared.models.current.runtime.context_length

    shared.models.load("long", "llama.cpp", {"context_length": 512, "cpu_memory": "30MiB"})
    first = shared.models.current
    with acting_as(Person("guest", is_admin=False)):
        assert length_after(1024) == 512
    assert (length_after(256), length_after(40000), shared.models.current) == (512, 512, first)  # less, and too much
    assert length_after(1024) == 1024
    assert shared.models.remembered.choice("long")[1]["context_length"] == 512
