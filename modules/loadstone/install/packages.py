"""The packages that install after the app is up, and the state that each can be in."""

import platform
import sys
from dataclasses import dataclass
from typing import Literal

from loadstone.installed import BINDING_VERSION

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
    supported: bool = True
    on_demand: bool = False  # it waits until something needs it
    label: str = ""

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def title(self) -> str:
        return self.label or self.name


@dataclass(frozen=True)
class PackageStatus:
    state: Literal["ready", "installing", "deferred", "failed", "missing", "unsupported"]
    detail: str = ""
    faster: str = ""  # what would make it so
    fraction: float | None = None

    @property
    def is_coming(self) -> bool:
        """Whatever needs it can wait for it."""
        return self.state in ("installing", "deferred")

    @property
    def label(self) -> str:
        return "when needed" if self.state == "deferred" else self.state

    def explain(self, name: str) -> str:
        """Why something that needs this package cannot be used."""
        if self.state == "installing":
            return f"{name} is still installing in the background. The Models tab shows how far it is."
        return f"{name} {'could not be installed' if self.state == 'failed' else 'is not installed'}. {self.detail}"


LLAMA_CPP = Package(
    "llama-cpp-python",
    BINDING_VERSION,
    "llama_cpp",
    "GGUF files, and the fastest replies",
    _COMPILER,
    label="llama.cpp",
)
CONVERTER = Package(
    "converter", BINDING_VERSION, "conversion", "More families on llama.cpp", "", label="llama.cpp's converter"
)
TORCH = Package(
    "torch",
    "2.14.1",
    "torch",
    "Most other loaders, training and the lab",
    "",
    ("accelerate==1.16.0", "bitsandbytes==0.50.2", "rwkv==0.8.32"),
    supported=(sys.platform, platform.machine()) != ("darwin", "x86_64"),  # it has no build for Intel Macs
    label="PyTorch",
)
GPTQMODEL = Package(
    "gptqmodel",
    "7.7.0",
    "gptqmodel",
    "The gptq and awq loaders, and data sets",
    _COMPILER,
    ("optimum==2.3.0",),
    supported=TORCH.supported,
    on_demand=True,
    label="GPTQModel",
)
DEEPSPEED = Package(
    "deepspeed",
    "0.20.3",
    "deepspeed",
    "The deepspeed loader",
    _COMPILER,
    supported=sys.platform == "linux",
    on_demand=True,
    label="DeepSpeed",
)
PEFT = Package("peft", "0.22.0", "peft", "Training a LoRA", "", supported=TORCH.supported, on_demand=True, label="PEFT")
PACKAGES = (LLAMA_CPP, CONVERTER, TORCH, GPTQMODEL, DEEPSPEED, PEFT)
BACKENDS = {
    "ggml": LLAMA_CPP,
    "converter": CONVERTER,
    **dict.fromkeys(("torch", "bitsandbytes", "rwkv"), TORCH),
    "gptqmodel": GPTQMODEL,
    "deepspeed": DEEPSPEED,
    "peft": PEFT,
}
