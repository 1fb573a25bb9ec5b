"""Run in a process of its own, as GPTQModel changes transformers when it is imported. Prints one line of JSON."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
from gptqmodel.looper.awq_processor import AWQProcessor
from transformers import AutoModelForCausalLM

from loadstone.lab.workers.awq_search import best_clip
from tests.support.data import expected
from tests.support.models import transformers_logprobs


def clips():
    """The share on which the two searches agree, and the share that is clipped at all."""
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 128), torch.randn(3, 400, 128) * torch.rand(128) * 4
    processor = SimpleNamespace(qcfg=SimpleNamespace(group_size=32, bits=4, sym=False))
    for name in ("pseudo_quantize_tensor", "_pseudo_quantize_tensor_into"):
        setattr(processor, name, partial(getattr(AWQProcessor, name), processor))
    theirs = AWQProcessor._compute_best_clip(processor, weight, inputs)
    clipped = theirs < weight.view(64, 4, 32).abs().amax(2, keepdim=True)
    return [
        part.float().mean().item() for part in (torch.isclose(best_clip(processor, weight, inputs), theirs), clipped)
    ]


def logprobs(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cpu")
    return transformers_logprobs(model, expected("llama-fp16")["prompt_ids"])


if __name__ == "__main__":
    print("\nFound:", json.dumps([clips(), *map(logprobs, sys.argv[1:])]))
