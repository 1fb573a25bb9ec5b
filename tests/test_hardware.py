"""What is made of machines that are described here, not present."""

import pytest

from loadstone.hardware import Gpu, system_memory, usable_cores
from loadstone.hardware.gpus import amd_gpus, parse_nvidia_listing
from loadstone.units import GIB, MIB

LISTING = (
    "8.6, 550.54.14, 00000000:01:00.0, GPU-aaa, NVIDIA RTX 3070, 8192, 8000\n"
    "8.9, 550.54.14, 00000000:0A:00.0, GPU-bbb, NVIDIA RTX 4090, 24564, 100\n"
)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("visible", "free"),
    [(None, [8000, 100]), ("1", [100]), ("GPU-aa", [8000]), ("1,0", [100, 8000]), ("", []), ("-1", [])],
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


def test_a_limit_on_a_group_above_this_process(tmp_path):
    files = {"own": "0::/user.slice/job", "user.slice/job/memory.max": "max", "user.slice/memory.max": 300 * MIB}
    write(tmp_path, files | {"user.slice/memory.stat": f"anon {100 * MIB}"})
    assert system_memory(tmp_path, tmp_path / "own") == (300 * MIB, 200 * MIB)
