from contextlib import ExitStack, contextmanager

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.data import expected

IDS = expected("llama-fp16")["prompt_ids"]


def with_lora(base, target, scale=1.0, **settings):
    """Saves a random adapter. Returns PEFT's log-probabilities with it, at `scale`."""
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.03)
    model.save_pretrained(target)
    for module in model.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", scale)
    return models.transformers_logprobs(model, IDS)


def with_lora_everywhere(model, target):
    """Saves a random adapter for every linear layer, router and expert. Returns PEFT's log-probabilities with it."""
    torch.manual_seed(0)
    linears = [path for path, module in model.named_modules() if type(module) is torch.nn.Linear and "layers." in path]
    fused = ("experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "mlp.router.weight")
    found = [target for target in fused if any(name.endswith(target) for name, _ in model.named_parameters())]
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=linears, target_parameters=found))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.03)
    adapted.save_pretrained(target)
    return models.transformers_logprobs(adapted, IDS)


def with_prefix(model, folder, kind="PREFIX_TUNING", slots=24, seed=0):
    """Saves a random deep prefix as PEFT does. Returns PEFT's own log-probabilities of `IDS` behind it."""
    import peft

    torch.manual_seed(seed)
    config = peft.get_peft_config({"peft_type": kind, "task_type": "CAUSAL_LM", "num_virtual_tokens": slots})
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return models.transformers_logprobs(adapted, IDS)


@contextmanager
def hooked(model, directions):
    """Adds each direction to the output of the layer of its number, by a plain forward hook."""
    layers = model.transformer.h if hasattr(model, "transformer") else model.get_decoder().layers
    with ExitStack() as hooks:
        for number, direction in directions.items():
            added = torch.tensor(direction, dtype=torch.float32)
            hooks.enter_context(layers[number].register_forward_hook(lambda _, __, output, added=added: output + added))
        yield model
