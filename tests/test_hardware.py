"""What is made of machines that are described here, not present."""

import pytest

from loadstone.catalog.entry import ModelEntry
from loadstone.catalog.hardware import Gpu, Hardware, amd_gpus, parse_nvidia_listing, system_memory, usable_cores
from loadstone.errors import LoadError
from loadstone.install import packages
from loadstone.install.environment import needs_vendor_torch
from loadstone.loaders import auto, ggml
from loadstone.loaders.memory import fit_gpu_layers
from loadstone.units import GIB, MIB
from tests.support.planning import plan

CARD = Gpu("cuda", "RTX 3070", 8 * GIB, 8 * GIB)
WITH_CARD = Hardware(8, 64 * GIB, 60 * GIB, (CARD,))
SEVEN_B = {"parameters": 7 * 10**9, "layers": 32, "cache_values_per_token": 2 * 32 * 4096, "context_length": 32768}
LISTING = "GPU-aaa, NVIDIA RTX 3070, 8192, 8000\nGPU-bbb, NVIDIA RTX 4090, 24564, 100\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("visible", "free"), [(None, [8000, 100]), ("1", [100]), ("GPU-aa", [8000]), ("", []), ("-1", [])]
)
def test_nvidia_cards(visible, free):
    assert [gpu.free_memory // MIB for gpu in parse_nvidia_listing(LISTING, visible)] == free


def test_amd_cards_but_not_built_in_graphics(tmp_path):
    for number, size in ((128, 512 * MIB), (129, 16 * GIB)):
        device = tmp_path / f"sys/class/drm/renderD{number}/device"
        write(device, {"vendor": "0x1002", "mem_info_vram_total": size, "mem_info_vram_used": GIB})
    assert amd_gpus(tmp_path) == ()
    assert amd_gpus(write(tmp_path, {"dev/kfd": ""})) == (Gpu("rocm", "AMD GPU", 16 * GIB, 15 * GIB),)


def test_a_containers_limits(tmp_path):
    write(tmp_path, {"cpu.max": "150000 100000", "memory.max": 300 * MIB, "memory.stat": f"anon {100 * MIB}"})
    assert (usable_cores(tmp_path), system_memory(tmp_path)) == (1, (300 * MIB, 200 * MIB))


@pytest.mark.parametrize(("offloads", "runtime"), [(True, "ggml"), (False, "torch")])
def test_auto_takes_whichever_runtime_reaches_the_card(shared, monkeypatch, offloads, runtime):
    monkeypatch.setattr(auto, "can_offload", lambda _: offloads)
    route = plan(shared, "llama-fp16", hardware=WITH_CARD)
    assert route.runtime == runtime
    assert route.recipe.gpu_layers == -1 if offloads else "without GPU support" in route.reason


def test_nothing_moves_to_the_cpu_in_silence(shared, monkeypatch):
    monkeypatch.setattr(ggml, "can_offload", lambda _: False)
    assert "runs on the CPU" in plan(shared, "llama.gguf", hardware=WITH_CARD).notes[0]
    with pytest.raises(LoadError, match="cannot run on a GPU"):
        plan(shared, "llama.gguf", hardware=WITH_CARD, options={"gpu_layers": 2})
    with pytest.raises(LoadError, match=r"needs 13 GiB in float16.*7 GiB to spare"):
        plan(shared, "gpt2-fp16", "fp16", hardware=WITH_CARD, entry=SEVEN_B)
    without_ggml = plan(shared, "gpt2-fp16", hardware=WITH_CARD, entry=SEVEN_B, unavailable={"ggml": "Not here."})
    assert "does not fit in the memory of the RTX 3070" in without_ggml.notes[0]


def test_layers_are_shared_out_by_free_memory(tmp_path):
    entry = ModelEntry("m", tmp_path, "gguf", **SEVEN_B)
    assert fit_gpu_layers(entry, 4 * GIB, 4096, [CARD]) == -1  # 4 + 2 of the 7 GiB that may be used
    assert fit_gpu_layers(entry, 12 * GIB, 4096, [CARD]) == 16


def test_the_context_is_capped_and_fitted_to_memory_unless_given(shared):
    def context(free, **options):
        route = plan(shared, "llama.gguf", hardware=Hardware(2, 64 * GIB, free), entry=SEVEN_B, options=options)
        return route.recipe.context_length, len(route.notes)

    assert context(60 * GIB) == (8192, 0)
    assert context(2 * GIB) == (2048, 1)  # half a MiB for each token
    assert context(2 * GIB, context_length=20000) == (20000, 0)
    with pytest.raises(LoadError, match="at most 32,768"):
        context(60 * GIB, context_length=40000)


@pytest.mark.parametrize(
    ("kind", "tool", "flag"), [("cuda", "nvcc", "-DGGML_CUDA=on"), ("rocm", "hipcc", "-DGGML_HIP=on")]
)
def test_llama_cpp_is_built_for_the_card_where_there_is_a_toolkit(tmp_path, monkeypatch, kind, tool, flag):
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    for variable in ("PATH", "CUDA_PATH", "ROCM_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    cards = [Gpu(kind, "Card", GIB, GIB)]
    (plain,) = packages.builds_for(packages.LLAMA_CPP, cards)
    assert "there is no" in plain.note
    (write(tmp_path, {f"bin/{tool}": ""}) / "bin" / tool).chmod(0o755)
    for_card, fallback = packages.builds_for(packages.LLAMA_CPP, cards)
    assert (for_card.environment["CMAKE_ARGS"], fallback.environment) == (flag, {})


def test_which_machines_need_another_build_of_torch():
    machines = [("win32", True, False), ("linux", False, True), ("linux", True, False), ("darwin", False, False)]
    assert [needs_vendor_torch(*machine) for machine in machines] == [True, True, False, False]
