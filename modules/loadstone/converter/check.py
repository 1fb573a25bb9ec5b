"""Compares a cut of the model in llama.cpp with the same cut in transformers."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from loadstone.converter.cut import WINDOW, cut_down, model_class
from loadstone.converter.job import logits_of_gguf
from loadstone.converter.library import Weights, deferred
from loadstone.converter.sources import in_memory
from loadstone.converter.writing import write_gguf
from loadstone.process.parent import run_job
from loadstone.runtimes.torch.embeds import MixedInput
from loadstone.tasks import Task

# Both compute in float32, but llama.cpp looks up some activation functions in a table of float16.
TOLERANCE = 0.01
_TEXTS, _SOFT_PROMPT = 4, 4


def difference(
    config: Mapping[str, Any], weights: Weights, hparams_of: Callable[[Any], dict[str, Any]], scratch: Path
) -> float:
    """Between their logits, as a share of the logits' own spread. `scratch` is a file to write the cut to."""
    small, kept = cut_down(config, weights)
    texts = np.random.default_rng(0).integers(1, small.vocab_size, (_TEXTS, 3 * WINDOW)).tolist()
    cut: Weights = {name: partial(deferred, in_memory(values)) for name, values in kept.items()}
    write_gguf(hparams_of(small), cut, None, scratch, lambda *_: None)
    embeds, wanted = _run_transformers(small, kept, texts)
    # In a process without PyTorch, as always: it may abort, and the two can bring different OpenMP libraries.
    found = run_job(partial(logits_of_gguf, scratch, embeds, texts), "llama.cpp", Task("Checking"))
    found, wanted = (logits - logits.mean(axis=-1, keepdims=True) for logits in (found, wanted))
    shares = np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1).clip(1e-6)
    # Between two experts of almost the same score, the two may choose differently, which spoils the rest of that text.
    # A fault shows in every text.
    return float(shares.mean(axis=1).min())


def _run_transformers(config: Any, weights: dict[str, torch.Tensor], texts: list[list[int]]) -> tuple[Any, Any]:
    """A short soft prompt, as architectures scale those in different places, and each text's logits behind it."""
    head = weights.get("lm_head.weight")
    model, outcome = model_class(config).from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        generation_config=GenerationConfig(),
        output_loading_info=True,
    )
    if missing := outcome["missing_keys"]:
        raise KeyError(min(missing))
    inputs = MixedInput(model.eval(), torch.device("cpu"))
    with inputs.watching():
        model(input_ids=torch.tensor([texts[0][:1]]), use_cache=False)
    embeds, logits = inputs.embed(texts[0][-_SOFT_PROMPT:]), []
    for tokens in texts:
        with inputs.arguments([embeds, tokens]) as arguments:
            outputs = model(**arguments, use_cache=False)
        if "logits" in outputs:
            logits.append(outputs.logits)
        else:
            logits.append(
                outputs.last_hidden_state @ (model.get_input_embeddings().weight if head is None else head.float()).T
            )
    return embeds.numpy(), torch.cat(logits)[:, _SOFT_PROMPT:].numpy()
