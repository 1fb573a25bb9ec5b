"""The builds that pip can install for this machine: PyTorch's variants, and llama.cpp compiled here."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loadstone.hardware.gpus import Gpu, torch_build, torch_problem
from loadstone.install.packages import LLAMA_CPP, TORCH, Package

_CUDA_VARIANTS = ("cu130", "cu126")  # those of TORCH.version. Linux's default is the first


@dataclass(frozen=True)
class Build:
    target: str = "default"
    note: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    uv_arguments: tuple[str, ...] = ()  # uv knows where PyTorch keeps its other builds, and pip does not


def builds_for(package: Package, gpus: Sequence[Gpu]) -> list[Build]:
    """The builds to try, best first."""
    if package == TORCH:
        has_rocm = bool(shutil.which("rocminfo") or Path("/opt/rocm").exists())
        return torch_builds(sys.platform, gpus, has_rocm=has_rocm)
    return _llama_cpp_builds(gpus) if package == LLAMA_CPP else [Build()]


def torch_builds(system: str, gpus: Sequence[Gpu], *, has_rocm: bool) -> list[Build]:
    default = {"darwin": "mps", "win32": "cpu"}.get(system, _CUDA_VARIANTS[0])
    if system == "darwin":
        return [Build(note="The build for Apple's GPUs.")]
    # The build that drives the most cards, and of those the newest.
    served = {variant: [gpu for gpu in gpus if not torch_problem(variant, gpu)] for variant in _CUDA_VARIANTS}
    variant = max(served, key=lambda one: len(served[one]))
    if served[variant]:
        note = f"The build for the {served[variant][0].name} ({variant})."
    elif gpus and gpus[0].kind == "rocm" and has_rocm:
        variant, note = "rocm", f"The build that uv chose for the {gpus[0].name}."
    else:
        variant, note = "cpu", "The build for the CPU."
    if variant == default:
        return [Build(note=note)]
    arguments = (f"--torch-backend={variant}", f"{TORCH.requirement}+{variant}")
    if variant == "rocm":  # it has to match the installed ROCm
        arguments = ("--torch-backend=auto", TORCH.requirement)
    return [
        Build(variant, note, uv_arguments=("--reinstall-package=torch", *arguments)),
        Build(note=f"The default build: the one that suits this machine ({variant}) could not be fetched."),
    ]


def torch_advice(gpus: Sequence[Gpu]) -> str:
    """Why the installed PyTorch leaves a GPU idle, and the cure. Empty if it does not."""
    if not (problem := next(filter(None, (torch_problem(torch_build(), gpu) for gpu in gpus)), None)):
        return ""
    best = builds_for(TORCH, gpus)[0]
    if best.uv_arguments and best.target not in ("cpu", torch_build()):
        return f"{problem} Run `pip install uv`, and then `uv pip install {' '.join(best.uv_arguments)}`."
    return f"{problem} {'Install ROCm' if gpus[0].kind == 'rocm' else 'Update the driver'}, and start Loadstone again."


def _llama_cpp_builds(gpus: Sequence[Gpu]) -> list[Build]:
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
