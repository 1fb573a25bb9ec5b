"""A LoRA on every linear layer, through PEFT. Its factors are views of one tensor, which is what a run keeps."""

import json
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.optim.adam import adam

from loadstone.errors import LoadstoneError
from loadstone.training.lora_files import LoraLayout
from loadstone.training.trainer.learners import Learner, root_mean_square
from loadstone.training.trainer.network import Network


class LoraLearner(Learner):
    def __init__(self, model: Any, network: Network, rank: int, seed: int) -> None:
        torch.manual_seed(seed)
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        try:
            tuned = get_peft_model(model, config).eval()  # which changes `model` itself
        except ValueError as error:
            raise LoadstoneError(
                f"PEFT cannot put a LoRA on this model. Train a soft prompt. It says: {error}"
            ) from None
        factors = {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad}
        self._modules = [tuned.get_submodule(name.removesuffix(".weight")) for name in factors]
        self._shapes = [weight.shape for weight in factors.values()]
        self._nothing = network.embed([])
        self.start = torch.cat([weight.detach().float().flatten() for weight in factors.values()])
        self.usual_size = root_mean_square(self.start)
        # A wider layer adds up more changes, so each must be smaller: 0.0002 at a width of 4,096.
        self.usual_rate = float(f"{0.8 / max(network.hidden_size, 256):.2g}")
        settings = tuned.peft_config["default"].to_dict() | {"inference_mode": True}
        shapes = {name.replace(".default.", "."): [*weight.shape] for name, weight in factors.items()}
        self.layout = LoraLayout(json.loads(json.dumps(settings, default=sorted)), shapes)

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        parts = values.split([shape.numel() for shape in self._shapes])
        for module, part, shape in zip(self._modules, parts, self._shapes, strict=True):
            module._parameters["weight"] = part.view(shape)
        return self._nothing

    def first_memory(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(2, len(values))

    def direction(self, gradient: torch.Tensor, memory: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        moved, memory = torch.zeros_like(gradient), memory.clone()
        settings: dict[str, Any] = {"lr": 1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0}
        state: tuple[list[torch.Tensor], ...] = [memory[0]], [memory[1]], [], [torch.tensor(float(step))]
        adam([moved], [gradient], *state, amsgrad=False, maximize=False, **settings)
        return -moved, memory
