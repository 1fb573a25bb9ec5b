"""Runs a mixture's experts one by one. transformers fuses them into tensors that take neither a kernel nor a LoRA."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from loadstone.runtimes.torch.modules import linear_shape

# From a fused projection's name, an expert's number and its input, to its output.
Project = Callable[[str, int, torch.Tensor], torch.Tensor]

GATE_UP, HALVES = "gate_up_proj", ("gate_proj", "up_proj")
_FUSED = (GATE_UP, "up_proj", "down_proj")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STORED = re.compile(r".*?\.(\d+)\.(?:\w+\.)?experts\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])")
_BLOCK = re.compile(r".*?\.(\d+)\.")


class ExpertLayer(NamedTuple):
    experts: str  # the path of the module that holds them all
    number: int
    name: str

    @property
    def path(self) -> str:
        return f"{self.experts}.{self.number}.{self.name}"


class ExpertIndex:
    """Finds the module for an expert that a file stores by itself, whatever that file calls the mixture."""

    def __init__(self, model: Any) -> None:
        found = ((_BLOCK.match(path), path) for path, module in model.named_modules() if is_experts(module))
        self._of_block = {int(match[1]): path for match, path in found if match}

    def find(self, stored_path: str) -> ExpertLayer | None:
        if not (match := _STORED.fullmatch(stored_path)) or int(match[1]) not in self._of_block:
            return None
        return ExpertLayer(self._of_block[int(match[1])], int(match[2]), _MIXTRAL_NAMES.get(match[3], match[3]))


def is_experts(module: object) -> bool:
    """transformers gives this attribute to every class whose experts it can run in more than one way."""
    return hasattr(module, "is_transposed") and hasattr(module, "num_experts")


def layer_shapes(experts: Any) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of one expert's layers, fused and not."""
    if _is_separate(experts):
        shapes = {name: linear_shape(layer) or (0, 0) for name, layer in experts.get_submodule("0").items()}
        return shapes | ({GATE_UP: (2 * shapes["up_proj"][0], shapes["up_proj"][1])} if experts.has_gate else {})
    shapes = {}
    for name in _FUSED:
        if (weight := getattr(experts, name, None)) is not None:
            _, rows, columns = getattr(weight, "ds_shape", weight.shape)  # DeepSpeed keeps only a part of it here
            shapes[name] = (columns, rows) if experts.is_transposed else (rows, columns)
    if experts.has_gate:
        shapes |= dict.fromkeys(HALVES, (shapes[GATE_UP][0] // 2, shapes[GATE_UP][1]))
    return shapes


def separate(experts: Any) -> None:
    """Drop the fused tensors. Each expert then needs its layers, at `ExpertLayer.path`."""
    for name, _ in list(experts.named_parameters(recurse=False)):
        delattr(experts, name)
    for number in range(experts.num_experts):
        experts.add_module(str(number), torch.nn.ModuleDict())
    experts.forward = partial(run_experts, experts, partial(project, experts))


def project(experts: Any, name: str, number: int, inputs: torch.Tensor) -> torch.Tensor:
    if _is_separate(experts):
        layers = experts._modules[str(number)]
        return torch.cat([layers[half](inputs) for half in HALVES], -1) if name == GATE_UP else layers[name](inputs)
    weight = getattr(experts, name)[number]
    bias = getattr(experts, f"{name}_bias")[number] if experts.has_bias else None
    return torch.nn.functional.linear(inputs, weight.T if experts.is_transposed else weight, bias)


def run_experts(
    experts: Any, project: Project, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """In the place of the module's `forward`. `hidden_states` is [tokens, width], and the others [tokens, chosen]."""
    result, choices = torch.zeros_like(hidden_states), top_k_index.cpu()
    for number in choices.unique().tolist():
        tokens, places = (index.to(hidden_states.device) for index in torch.where(choices == number))
        if experts.has_gate:
            inner = experts._apply_gate(project(GATE_UP, number, hidden_states[tokens]))
        else:
            inner = experts.act_fn(project("up_proj", number, hidden_states[tokens]))
        output = project("down_proj", number, inner)
        if experts.has_post_expert_norm:
            output = experts._apply_post_expert_norm(output, top_k_index[tokens, places])
        result.index_add_(0, tokens, (output * top_k_weights[tokens, places, None]).to(result.dtype))
    return result


def _is_separate(experts: Any) -> bool:
    return "0" in experts._modules
