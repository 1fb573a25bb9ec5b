"""Saves what the `8bit` and `4bit` loaders would make at every load."""

from pathlib import Path

import torch

from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.loading import choose_device, load_model
from loadstone.tasks import Report


def quantize(runtime_config: TorchConfig, folder: Path, report: Report) -> list[str]:
    torch.set_num_threads(runtime_config.threads)
    device, _, device_notes = choose_device(runtime_config, runtime_config.placement.main)
    report("Quantizing it with bitsandbytes", None)
    # In 16 bits on a CPU too, or the embeddings would be saved at twice their size.
    model, notes = load_model(runtime_config, device, getattr(torch, runtime_config.dtype), report, whole=True)
    report("Saving it", None)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)  # the loader's empty one
    return [*device_notes, *notes]
