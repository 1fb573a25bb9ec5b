"""The packages that compile or may fail to install, and how each is built for this machine."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loadstone.hardware import Gpu

_COMPILER = (
    "It needs a C++ compiler: build-essential on Debian and Ubuntu, `xcode-select --install` on macOS, "
    "or Visual Studio's Build Tools on Windows."
)


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    module: str
    purpose: str
    cure: str
    companions: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ("linux", "darwin", "win32")

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.version}"


LLAMA_CPP = Package("llama-cpp-python", "0.3.38", "llama_cpp", "GGUF files, and the fastest replies", _COMPILER)
GPTQMODEL = Package("gptqmodel", "7.7.0", "gptqmodel", "The gptq and awq loaders", _COMPILER, ("optimum==2.3.0",))
DEEPSPEED = Package("deepspeed", "0.20.3", "deepspeed", "The deepspeed loader", _COMPILER, platforms=("linux",))
CONVERTER = Package("llama.cpp's converter", LLAMA_CPP.version, "conversion", "Running more families on llama.cpp", "")
PACKAGES = (CONVERTER, LLAMA_CPP, GPTQMODEL, DEEPSPEED)
BACKENDS = {"ggml": LLAMA_CPP, "converter": CONVERTER, "gptqmodel": GPTQMODEL, "deepspeed": DEEPSPEED}


@dataclass(frozen=True)
class Build:
    target: str = "default"
    note: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)


def builds_for(package: Package, gpus: Sequence[Gpu]) -> list[Build]:
    """The builds to try, best first."""
    if package != LLAMA_CPP:
        return [Build()]
    if os.environ.get("CMAKE_ARGS"):
        return [Build("custom", "Built with your CMAKE_ARGS.", {"CMAKE_ARGS": os.environ["CMAKE_ARGS"]})]
    if not gpus:
        return [Build(note="Built for the CPU: no GPU was found.")]
    if gpus[0].kind == "metal":
        return [Build(note="Built for the Apple GPU (Metal).")]
    if gpus[0].kind == "cuda":
        toolkit, compiler = "CUDA", _find_tool("nvcc", "CUDA_PATH", "/usr/local/cuda")
        environment = {"CMAKE_ARGS": "-DGGML_CUDA=on", "CUDACXX": str(compiler)}
    else:
        toolkit, compiler = "ROCm", _find_tool("hipcc", "ROCM_PATH", "/opt/rocm")
        environment = {"CMAKE_ARGS": "-DGGML_HIP=on", "ROCM_PATH": str(compiler and compiler.resolve().parents[1])}
    if compiler is None:
        cure = f"Install the {toolkit} toolkit and start Loadstone again to use the {gpus[0].name}."
        return [Build(note=f"Built for the CPU: there is no {toolkit} toolkit. {cure}")]
    return [
        Build(gpus[0].kind, f"Built for the {gpus[0].name} ({toolkit}).", environment),
        Build(note=f"Built for the CPU: the {toolkit} build failed."),
    ]


def _find_tool(name: str, home_variable: str, usual_home: str) -> Path | None:
    found = shutil.which(name) or shutil.which(name, path=Path(os.environ.get(home_variable, usual_home)) / "bin")
    return Path(found) if found else None
