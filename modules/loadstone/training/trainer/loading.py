"""Loads the model to train on, as a `TrainingLoadPlan` says."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GgufConfig

from loadstone.errors import LoadError
from loadstone.runtimes.torch.loading import choose_device, load_model
from loadstone.runtimes.torch.lora import Lora
from loadstone.tasks import Report
from loadstone.training.plans import GgufWeights, TrainingLoadPlan

# Mean KL on one text. llama.cpp's rounding of activations gives under 0.02, and a misread model several nats.
_LARGEST_DISAGREEMENT = 0.15
_OTHER_COPY = "Train on the transformers folder that it was made from: the result applies to both."


def open_model(load_plan: TrainingLoadPlan, report: Report) -> tuple[Any, str, tuple[str, ...]]:
    """The model, its device's name, and notes."""
    torch.set_num_threads(load_plan.threads)
    weights = load_plan.weights
    device, device_name, notes = choose_device(weights)
    dtype = getattr(torch, weights.cpu_dtype if device.type == "cpu" else weights.dtype)
    report("Reading the weights", None)
    if isinstance(weights, GgufWeights):
        model = _read_gguf(weights, device, dtype)
    else:
        model, model_notes = load_model(weights, device, dtype, report)
        notes += model_notes
    for module in model.modules():
        # On such a processor, bitsandbytes would move 4-bit layers to a kernel that passes no gradient back.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if load_plan.adapter:
        Lora(model, load_plan.adapter, device, dtype).attach()
        notes += (f"The LoRA {load_plan.adapter.name} is applied, as it is in the chat.",)
    return model, device_name, notes


@torch.no_grad()
def _read_gguf(weights: GgufWeights, device: torch.device, dtype: torch.dtype) -> Any:
    path = weights.path
    try:
        model = AutoModelForCausalLM.from_pretrained(
            path.parent,
            gguf_file=str(path),
            dtype=dtype,
            device_map={"": device},
            quantization_config=GgufConfig(dequantize=True),
            trust_remote_code=False,
            use_kernels=False,
        ).eval()
        own = model(torch.tensor([weights.probe_tokens], device=device)).logits[0].float().cpu().log_softmax(-1)
        theirs = torch.tensor(weights.probe_logits).log_softmax(-1)
        disagreement = float((theirs.exp() * (theirs - own)).sum(-1).mean())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the reader raises whatever its many converters do
        raise LoadError(f"transformers cannot read {path.name} ({str(error)[:300]}). {_OTHER_COPY}") from None
    # The reader skips settings that it does not know.
    if not disagreement <= _LARGEST_DISAGREEMENT:
        raise LoadError(
            f"transformers and llama.cpp read {path.name} differently (KL {disagreement:.2f}). {_OTHER_COPY}"
        )
    return model
