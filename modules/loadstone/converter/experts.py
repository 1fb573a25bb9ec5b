"""Brings experts that a quantizer has stored one by one into the form in which their family is usually saved."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loadstone.converter.library import Weights

_SEPARATE = re.compile(r"(.*)\.experts\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_USUAL = {"gate_up": "experts.gate_up_proj", "down": "experts.down_proj"}
_GRANITE = {"gate_up": "input_linear.weight", "down": "output_linear.weight"}
_FUSED_NAMES = {"gpt_oss": _USUAL, "gemma4_text": _USUAL, "granitemoe": _GRANITE, "granitemoehybrid": _GRANITE}


def with_usual_experts(weights: Weights, model_type: str) -> Weights:
    if model_type == "mixtral":
        return {_as_mixtral(name): make for name, make in weights.items()}
    if model_type not in _FUSED_NAMES:
        return weights
    others, groups = {}, defaultdict[str, dict[tuple[int, bool], Callable[[], Any]]](dict)
    for name, make in weights.items():
        if match := _SEPARATE.fullmatch(name):
            owner, number, part, kind = match.groups()
            fused = _FUSED_NAMES[model_type]["down" if part == "down" else "gate_up"]
            groups[f"{owner}.{fused}{'_bias' if kind == 'bias' else ''}"][int(number), part == "up"] = make
        else:
            others[name] = make
    return others | {name: partial(_fused, parts, model_type == "gpt_oss") for name, parts in groups.items()}


def _as_mixtral(name: str) -> str:
    for usual, own in {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
        name = name.replace(usual, own)
    return name


def _fused(parts: dict[tuple[int, bool], Callable[[], Any]], transposed: bool) -> Any:
    """Each expert's gate rows, and then its up rows."""
    experts = defaultdict(list)
    for (number, _), make in sorted(parts.items()):
        experts[number].append(make())
    fused = torch.stack([torch.cat(halves) for halves in experts.values()])
    return fused.transpose(1, 2) if transposed and fused.ndim == 3 else fused
