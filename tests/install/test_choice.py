"""What is chosen for machines that are described here, not present."""

from dataclasses import replace

import pytest

from loadstone.hardware.gpus import Gpu, as_llama_cpp_sees, parse_nvidia_listing, torch_problem
from loadstone.install.builds import torch_builds
from loadstone.install.prebuilt import needed_name
from loadstone.install.releases import Machine, ways_for
from loadstone.installed import Device, Libraries
from loadstone.models.suggestions import recommend
from loadstone.units import GIB
from tests.support.described import MACHINES, machine


def nvidia(capability, driver):
    return Gpu("cuda", "GeForce", 8 * GIB, 7 * GIB, driver, capability, bus_id="0000:01:00.0")


def linux(*cards, glibc=(2, 39), **more):
    return replace(Machine("linux", "x64", glibc, cards, has_gpu=True, has_vulkan=True), **more)


RADEON = Gpu("rocm", "AMD GPU", 16 * GIB, 15 * GIB, bus_id="0000:03:00.0")
CUDA = ["ubuntu-cuda-12.8-x64.tar.gz", "ubuntu-vulkan-x64.tar.gz", "ubuntu-x64.tar.gz"]
WINDOWS = ["win-cuda-12.4-x64.zip", "win-vulkan-x64.zip", "win-cpu-x64.zip"]


@pytest.mark.parametrize(
    ("described", "archives", "obstacle"),
    [
        (linux(nvidia(8.9, 580)), CUDA, ""),
        (linux(nvidia(8.6, 535)), CUDA, ""),
        (linux(nvidia(6.1, 580)), CUDA, ""),
        (linux(nvidia(7.5, 535)), CUDA[1:], "driver 570 or newer, and this is 535"),
        (linux(nvidia(8.6, 470)), CUDA[1:], "Update the driver"),
        (linux(nvidia(3.5, 570)), CUDA[1:], "too old"),
        (linux(nvidia(8.9, 580), glibc=(2, 35)), CUDA[1:], "glibc 2.38"),
        (linux(nvidia(9.0, 580), has_vulkan=False), CUDA[::2], ""),
        (linux(), CUDA[1:], ""),
        (linux(has_vulkan=False), CUDA[2:], "libvulkan1"),
        (linux(has_gpu=False), CUDA[2:], ""),
        (linux(nvidia(12.1, 580), processor="arm64"), ["ubuntu-arm64.tar.gz"], "CMAKE_ARGS"),
        (linux(processor="riscv64", has_gpu=False), [], ""),
        (linux(nvidia(7.5, 560), system="win32", glibc=()), WINDOWS, ""),
        (linux(nvidia(7.5, 536), system="win32", glibc=()), WINDOWS[1:], "driver 551"),
        (Machine("win32", "arm64"), ["win-cpu-arm64.zip"], ""),
        (Machine("darwin", "arm64"), ["macos-arm64.tar.gz"], ""),
        (Machine("darwin", "x64"), ["macos-x64.tar.gz"], ""),
    ],
)
def test_the_archives_for_a_machine(described, archives, obstacle):
    ways, obstacles = ways_for(described)
    assert [way.archives[0].name for way in ways] == [f"llama-b12651-bin-{name}" for name in archives]
    assert all((way.name == "CUDA") == way.archives[-1].name.startswith("cudart-") for way in ways)
    assert [obstacle in one for one in obstacles] == ([True] if obstacle else [])


def test_only_libraries_are_unpacked():
    needed = (
        "libllama.so.1.0.0 libmtmd.so libggml-cpu-armv8.2_1.so libcublasLt.so.12 libcudart.so.12 LICENSE "
        "ggml-base.dll libomp.dll cublas64_12.dll libllama.1.0.0.dylib libggml-rpc.1.dylib llama.dll"
    )
    others = "llama-server llama-cli.exe libllama-common.so.1 llama-server-impl.dll libggml-rpc.so ggml-rpc.dll"
    assert [needed_name(f"llama-b12651/{name}") for name in needed.split()] == needed.split()
    assert not any(map(needed_name, others.split()))


@pytest.mark.parametrize(
    ("system", "gpus", "targets"),
    [
        ("linux", [nvidia(7.5, 580)], ["default"]),
        ("linux", [nvidia(6.1, 580)], ["cu126", "default"]),
        ("linux", [nvidia(8.6, 550)], ["cu126", "default"]),
        ("linux", [nvidia(6.1, 580), nvidia(8.6, 580)], ["cu126", "default"]),
        ("linux", [nvidia(12.0, 570)], ["cpu", "default"]),
        ("linux", [nvidia(3.5, 470)], ["cpu", "default"]),
        ("linux", [RADEON], ["rocm", "default"]),
        ("linux", [], ["cpu", "default"]),
        ("win32", [nvidia(8.9, 581)], ["cu130", "default"]),
        ("win32", [], ["default"]),
        ("darwin", [], ["default"]),
    ],
)
def test_the_pytorch_build_for_a_machine(system, gpus, targets):
    assert [build.target for build in torch_builds(system, gpus, has_rocm=True)] == targets


def test_what_the_default_pytorch_cannot_use():
    (card,) = parse_nvidia_listing("6.1, 580.65.06, 00000000:0A:00.0, GPU-a, GTX 1080, 8192, 8000", None)
    assert card.bus_id == "0000:0a:00.0"
    assert "compute capability 7.5, and the card has 6.1" in torch_problem("cu130", card)
    assert "driver 580, and this is 575" in torch_problem("cu130", nvidia(8.9, 575))
    assert torch_problem("cu130", RADEON)
    assert torch_problem("cpu", card)
    assert not any(
        (torch_problem("cu126", card), torch_problem("rocm", RADEON), torch_problem("cu130", nvidia(7.5, 580)))
    )


def test_the_gpus_are_those_of_the_backend(tmp_path):
    def seen(cards, *devices, now=(), cpu_is_faster=False):
        return as_llama_cpp_sees(cards, Libraries(tmp_path, devices, cpu_is_faster), lambda: now)

    arc = Device("Vulkan", "Arc B580", 12 * GIB, 11 * GIB, bus_id="0000:0c:00.0")
    radeon = Device("Vulkan", "Radeon RX 7800", 16 * GIB, 16 * GIB, bus_id=RADEON.bus_id)
    (card,) = seen((), arc, now=[replace(arc, free_memory=5 * GIB)])
    assert (card.name, card.free_memory, card.shares_ram) == ("Arc B580", 5 * GIB, False)
    assert "Only llama.cpp" in card.torch_problem
    assert seen((), arc, now=[]) == ()  # it has been taken out
    assert seen((RADEON,), radeon) == seen((RADEON,)) == (RADEON,)
    assert [gpu.kind for gpu in seen((RADEON,), radeon, arc, now=[radeon, arc])] == ["rocm", "vulkan"]
    assert seen((), replace(arc, backend="CUDA")) == ()  # CUDA_VISIBLE_DEVICES hides it
    built_in = Device("Vulkan", "Radeon 780M", GIB, GIB, integrated=True)
    assert seen((), built_in)[0].shares_ram
    assert seen((), built_in, cpu_is_faster=True) == ()


def test_the_model_on_offer():
    built_in = replace(machine(64), gpus=(Gpu("vulkan", "Radeon 780M", 32 * GIB, 32 * GIB, integrated=True),))
    machines = (machine(5), machine(64), built_in, MACHINES["8 GB"], MACHINES["24 GB"], MACHINES["Apple"])
    offers = [(known.label.split()[1], where) for known, where in map(recommend, machines)]
    assert offers == [("2B", "ram"), ("4B", "ram"), ("4B", "gpu"), ("9B", "gpu"), ("27B", "gpu"), ("27B", "gpu")]
    assert recommend(machine(64, disk=1)) is None
