"""The experts of a packed checkpoint, which stores them one by one. They stay so, each layer on a kernel."""

from typing import Any

import torch

from loadstone.errors import LoadError
from loadstone.files import read_object
from loadstone.formats.packed.claims import Claim
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.experts import GATE_UP, ExpertIndex, layer_shapes


class StoredExperts:
    """Raises unless each mixture that has any of them has them all, in the shapes that its config calls for."""

    def __init__(self, config: TorchConfig, skeleton: Any) -> None:
        checkpoint, index = config.checkpoint, ExpertIndex(skeleton)
        stored = {name.removesuffix(".weight"): info.shape for name, info in checkpoint.plain.items()}
        stored |= {layer.path: (layer.outputs, layer.inputs) for layer in checkpoint.packed.values()}
        layers = {stored_path: layer for stored_path in stored if (layer := index.find(stored_path))}
        self.paths = {stored_path: layer.path for stored_path, layer in layers.items()}  # to those in the model
        self.modules = sorted({layer.experts for layer in layers.values()})
        self.fused_shapes: dict[str, tuple[int, ...]] = {}  # of the parameters that they take the place of
        wanted: dict[str, tuple[int, int]] = {}
        for path in self.modules:
            experts = skeleton.get_submodule(path)
            if not experts.is_concatenated:
                _check_split_in_halves(config)
            self.fused_shapes |= {f"{path}.{name}": own.shape for name, own in experts.named_parameters(recurse=False)}
            shapes = {name: shape for name, shape in layer_shapes(experts).items() if name != GATE_UP}
            wanted |= {f"{path}.{at}.{name}": shapes[name] for at in range(experts.num_experts) for name in shapes}
        found = {path: stored[stored_path] for stored_path, path in self.paths.items()}
        if missing := sorted(wanted.keys() - found.keys()):
            raise LoadError(f"{checkpoint.lacks(missing)} Download the model again.")
        if wrong := next((path for path, shape in found.items() if wanted.get(path) != shape), None):
            raise LoadError(
                f"config.json calls for other experts than {config.entry_file.name} has ({wrong}). "
                "Use the config.json that came with these weights."
            )


def float_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    linear.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
    return linear


def _check_split_in_halves(config: TorchConfig) -> None:
    """gpt-oss interleaves its gate and up rows. GPTQModel just cuts them in two, and other tools may sort them."""
    stated = read_object(config.entry_file.with_name("config.json"), optional=True).get("quantization_config")
    if not (isinstance(stated, dict) and Claim("config.json", stated).by_gptqmodel):
        raise LoadError(
            "Tools split this model's experts in different ways, and config.json does not say that GPTQModel made it. "
            "Use the original MXFP4 weights, or a GGUF."
        )
