"""Listens in on GPTQModel's AWQ search, which keeps no results, and mends what makes it slow or wrong.

These are its private parts. Its version is pinned, and tests compare the results with its own.
"""

from typing import Any

import torch
from gptqmodel.looper import awq_processor

from loadstone.lab.workers.awq_results import adds_one

RESULTS_NAME = "awq-search-results.pt"
_CLIPS = [1 - step / 20 for step in range(10)]


def follow_search(model: Any) -> dict[str, list[Any]]:
    """Hook into the search. Returns lists of scales and clips in llm-awq's form, which fill as it runs."""
    found: dict[str, list[Any]] = {"scale": [], "clip": []}
    processor = awq_processor.AWQProcessor
    scale, clip, pack = awq_processor.apply_scale, awq_processor.apply_clip, processor.pack_module

    def prefix(layer: Any) -> str:
        return next(f"{path}." for path, module in model.named_modules() if module is layer)

    def apply_scale(layer: Any, entries: list[Any], input_feat_dict: Any = None) -> None:
        for entry in entries:
            before, after, scales, _ = entry
            weight = getattr(module := layer.get_submodule(before), "weight", None)
            # It knows only two of the norms that multiply by 1 + weight.
            is_offset = weight is not None and weight.ndim == 1 and adds_one(module)
            wanted = (module.weight + 1) / scales.to(module.weight.device) - 1 if is_offset else None
            scale(layer, [entry], input_feat_dict)
            if wanted is not None:
                module.weight.data = wanted.to(module.weight)
            found["scale"].append((prefix(layer) + before, tuple(prefix(layer) + one for one in after), _kept(scales)))

    def apply_clip(layer: Any, entries: list[Any]) -> None:
        clip(layer, entries)
        found["clip"] += [(prefix(layer) + name, _kept(limits)) for name, limits in entries]

    def pack_module(self: Any, module: Any) -> None:
        if module.weight.dtype == torch.float32:  # which it can search in, but not pack
            module.weight.data = module.weight.data.half()
        pack(self, module)

    awq_processor.apply_scale, awq_processor.apply_clip = apply_scale, apply_clip
    processor.pack_module, processor._compute_best_clip = pack_module, best_clip
    return found


def best_clip(processor: Any, weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """For each group, the limit that changes its output least.

    GPTQModel multiplies every weight by every input for each candidate. The mean squared change is also d'Hd, where d
    is the group's rounding error and H the second moments of its inputs.
    """
    size = processor.qcfg.group_size
    activations = inputs.reshape(-1, inputs.shape[-1])
    activations = activations[:: max(1, len(activations) // 512)].to(weight.device).float()
    activations = activations.unflatten(1, (-1, size)).transpose(0, 1)
    moments, groups = activations.mT @ activations, weight.unflatten(1, (-1, size))
    largest, errors = groups.abs().amax(2, keepdim=True), []
    for share in _CLIPS:
        clipped = groups.clamp(-largest * share, largest * share).flatten(1)
        change = (processor.pseudo_quantize_tensor(clipped)[0].view_as(groups) - groups).float().transpose(0, 1)
        errors.append(((change @ moments) * change).sum(2).T)
    best = torch.stack(errors).nan_to_num(torch.inf).argmin(0)
    return (largest * torch.tensor(_CLIPS, device=weight.device)[best][..., None]).to(weight.dtype)


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().clone()
