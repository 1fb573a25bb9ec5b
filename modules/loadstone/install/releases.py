"""llama.cpp's own release at the binding's commit, and which of its archives suit a machine."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from loadstone.hardware.gpus import Gpu, nvidia_gpus

COMMIT, TAG = "f5e6915c2", "b12651"
RELEASE_URL = f"https://github.com/ggml-org/llama.cpp/releases/download/{TAG}"


@dataclass(frozen=True)
class Archive:
    name: str
    megabytes: int
    sha256: str


_ARCHIVES = {
    "ubuntu-x64.tar.gz": (23, "17b242259181d5b1b1f7719aba27929700a8b0dab39bfaef1b971a992b397b38"),
    "ubuntu-vulkan-x64.tar.gz": (37, "0bbcf2093f15c64c8a9bf54b809c9b2c812b982992dc2fbc9b36720c1d32cf13"),
    "ubuntu-cuda-12.8-x64.tar.gz": (220, "cb099350c6a025e67eefaa13f2b67b2dcce53e38a0da22476e070d166ef367ea"),
    "ubuntu-arm64.tar.gz": (19, "b4a8d17e16a1b42f6a1395dc5cd6967ec0d98005eb3be85b7eb893b082306ed4"),
    "macos-arm64.tar.gz": (17, "264fd872de61679c45ad57e1e21c2a2a54e29b35734ecf3d50f24166447ab8d2"),
    "macos-x64.tar.gz": (12, "34c19771545479a783d3b68c446383ab703033890c052d3ff0b860a5c9f59e56"),
    "win-cpu-x64.zip": (25, "b2d794fa7587aba29f654d717ff9b73e31caeabf50a7766692903008bbe0855d"),
    "win-vulkan-x64.zip": (39, "e58fa9a137d8046c69334005ad6fb3e904ddc7e56f2a61ad1b844335826ef3f4"),
    "win-cuda-12.4-x64.zip": (358, "1a6c090f76fab41260b5b7597c6fb1add1fad2efaac692ae2673a22366220a29"),
    "win-cpu-arm64.zip": (13, "756a62761e476536f007c866d46fa14125f6ca32d98cee6af14685659bd9f244"),
}
_CUDA_RUNTIMES = {
    "linux": Archive(
        f"cudart-llama-{TAG}-bin-ubuntu-cuda-12.8-x64.tar.gz",
        594,
        "485df8f0b0ab30c15807d25fd23a821aeaef62a3947722c683429491a5e0d027",
    ),
    "win32": Archive(
        "cudart-llama-bin-win-cuda-12.4-x64.zip",
        391,
        "8c79a9b226de4b3cacfd1f83d24f962d0773be79f1e7b75c6af4ded7e32ae1d6",
    ),
}
_CPU = {
    ("linux", "x64"): "ubuntu-x64.tar.gz",
    ("linux", "arm64"): "ubuntu-arm64.tar.gz",
    ("darwin", "x64"): "macos-x64.tar.gz",
    ("win32", "x64"): "win-cpu-x64.zip",
    ("win32", "arm64"): "win-cpu-arm64.zip",
}
_VULKAN = {("linux", "x64"): "ubuntu-vulkan-x64.tar.gz", ("win32", "x64"): "win-vulkan-x64.zip"}
_CUDA = {("linux", "x64"): "ubuntu-cuda-12.8-x64.tar.gz", ("win32", "x64"): "win-cuda-12.4-x64.zip"}
# Most cards get PTX, which only a driver as new as that CUDA can compile. Any driver of CUDA 12 serves the rest.
_DRIVER_FOR_PTX, _DRIVER_FOR_CUDA_12, _HAS_MACHINE_CODE = {"linux": 570, "win32": 551}, 528, (8.6, 8.9)
_OLDEST_CAPABILITY = 5.0
_GLIBC_FOR_CUDA = (2, 38)  # it is built on Ubuntu 24.04


@dataclass(frozen=True)
class Machine:
    system: str
    processor: str
    glibc: tuple[int, ...] = ()
    nvidia: tuple[Gpu, ...] = ()
    has_gpu: bool = False  # of any maker, or integrated
    has_vulkan: bool = False


@dataclass(frozen=True)
class Way:
    name: str
    archives: tuple[Archive, ...]

    @property
    def needs_gpu(self) -> bool:
        return self.name in ("CUDA", "Vulkan")


def this_machine() -> Machine:
    processor = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(name := platform.machine().lower(), name)
    library, version = platform.libc_ver()
    glibc = tuple(map(int, version.split(".")[:2])) if library == "glibc" else ()
    try:
        has_vulkan = bool(ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"))
    except OSError:
        has_vulkan = False
    nvidia = nvidia_gpus()
    has_gpu = has_vulkan if sys.platform == "win32" else any(Path("/dev/dri").glob("renderD*"))
    # ggml uses a device that is no GPU, such as lavapipe, only if this variable names it.
    has_gpu = bool(has_gpu or nvidia or os.environ.get("GGML_VK_VISIBLE_DEVICES"))
    return Machine(sys.platform, processor, glibc, nvidia, has_gpu, has_vulkan)


def ways_for(machine: Machine) -> tuple[list[Way], list[str]]:
    """The ways to try, best first, and what keeps a faster one from this machine."""
    key, ways, obstacles = (machine.system, machine.processor), [], []
    if key == ("darwin", "arm64"):
        return [Way("Metal", (_archive("macos-arm64.tar.gz"),))], []
    if machine.nvidia and key in _CUDA:
        if obstacle := _cuda_obstacle(machine):
            obstacles.append(obstacle)
        else:
            ways.append(Way("CUDA", (_archive(_CUDA[key]), _CUDA_RUNTIMES[machine.system])))
    if machine.has_gpu and key not in _VULKAN:
        obstacles.append("No GPU build is pinned for this processor. Compile one with CMAKE_ARGS, or use --llama-cpp.")
    elif machine.has_gpu and machine.has_vulkan:
        ways.append(Way("Vulkan", (_archive(_VULKAN[key]),)))
    elif machine.has_gpu and not ways:
        cure = "the GPU's newest driver" if machine.system == "win32" else "it (libvulkan1 and mesa-vulkan-drivers)"
        obstacles.append(f"The GPU needs Vulkan. Install {cure}, and start Loadstone again.")
    if key in _CPU:
        ways.append(Way("CPU", (_archive(_CPU[key]),)))
    return ways, obstacles


def _cuda_obstacle(machine: Machine) -> str | None:
    for card in machine.nvidia:
        if 0 < card.capability < _OLDEST_CAPABILITY:
            return f"The {card.name} is too old for CUDA 12."
        needed = _DRIVER_FOR_CUDA_12 if card.capability in _HAS_MACHINE_CODE else _DRIVER_FOR_PTX[machine.system]
        if card.driver < needed:
            return f"CUDA needs NVIDIA's driver {needed} or newer, and this is {card.driver}. Update the driver."
    if machine.system == "linux" and machine.glibc < _GLIBC_FOR_CUDA:
        return (
            "The CUDA build needs glibc 2.38, as in Ubuntu 24.04. With the CUDA toolkit, "
            "CMAKE_ARGS=-DGGML_CUDA=on compiles one here."
        )
    return None


def _archive(suffix: str) -> Archive:
    return Archive(f"llama-{TAG}-bin-{suffix}", *_ARCHIVES[suffix])
