"""Converts an embedding or rerank model. Then both runtimes read the same texts, which checks it and times them."""

from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loadstone.converter.encoder_job import ARCHITECTURES, ENCODER_VERSION, EncoderJob, timings_path
from loadstone.converter.hparams import converter_hparams
from loadstone.converter.library import Weights, config_of, deferred
from loadstone.converter.sources import SourceReader, in_memory
from loadstone.converter.writing import write_gguf
from loadstone.engine.encoding.encoder import EncodeRequest
from loadstone.errors import BadFileError, LoadError, OutOfMemoryError, WorkerError
from loadstone.files import write_object
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.process.parent import run_job
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.encoders import try_encoder
from loadstone.tasks import Report, Task

# The distance between two vectors, as a share of their length. 0.03 is a cosine of 0.9995.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.03, 0.1
_TRIAL_WEIGHTS = 10**9  # a CPU reads as many texts as the model goes into this
_FEWEST_TEXTS, _MOST_TEXTS_ON_A_CPU, _TEXTS_ON_A_GPU = 3, 24, 256
_LONGEST_WINDOW = 1024  # that is tried
# Capitals, accents, digits and other scripts, on which two tokenizers are likely to differ.
_TEXT = (
    "The harbour master's café opens at 7:30, and the first ferry to Århus leaves soon after. Tickets cost €12.50; "
    "children under five travel free. 灯台は港の北にあります。 Если идёт дождь, паром всё равно отправляется. "
    "Dogs must be kept on a lead while the ramp is down, and bicycles go on the lower deck, behind the lorries."
)
_WORDS = _TEXT.split()


@torch.no_grad()
def convert_encoder(job: EncoderJob, on_ggml: LlamaCppConfig, target: Path, report: Report) -> None:
    try:
        _write(job, target, report)
    except (OSError, BadFileError, MemoryError):
        raise
    except Exception as error:
        brief = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise UnmappableError(f"llama.cpp's converter failed ({brief})") from None
    report("Checking the conversion against transformers", None)
    request = _trial(job, on_gpu=on_ggml.gpu_layers != 0)
    # In a process without PyTorch, as always: it may abort, and the two can bring different OpenMP libraries.
    trial = partial(try_encoder, replace(on_ggml, path=target), job.converted_recipe, request)
    try:
        found, ggml_seconds = run_job(trial, "llama.cpp", Task("Checking"))
    except OutOfMemoryError:
        raise
    except (LoadError, WorkerError) as error:
        raise UnmappableError(f"a trial of it failed ({str(error)[:300].rstrip('.')})") from None
    wanted, torch_seconds = try_encoder(job.on_torch, job.recipe, request, lambda *_: None)
    sizes = np.linalg.norm(wanted, axis=-1).clip(1 if job.recipe.task == "rerank" else 1e-6)  # a logit may be near 0
    off_by = float((np.linalg.norm(found - wanted, axis=-1) / sizes).max())
    dtype = job.on_torch.cpu_dtype if job.on_torch.placement.main == "cpu" else job.on_torch.dtype
    if not off_by <= (_TOLERANCE if dtype == "float32" else _TOLERANCE_IN_16_BITS):
        raise UnmappableError(f"llama.cpp differs from transformers by {off_by:.0%}")
    timings = {"device": on_ggml.device, "ggml_seconds": ggml_seconds, "torch_seconds": torch_seconds}
    write_object(timings_path(on_ggml.path), {"version": ENCODER_VERSION, **timings})


def _write(job: EncoderJob, target: Path, report: Report) -> None:
    config, reader = job.checkpoint.config, SourceReader(job.checkpoint)
    architecture = ARCHITECTURES[config["model_type"]]
    hparams = converter_hparams(config_of(config), architecture, config)
    hparams.pop("id2label", None)  # of a classifier, which is left out
    if config.get("sliding_window") and config.get("use_bidirectional_attention"):
        hparams["sliding_window"] = config["sliding_window"]  # transformers has halved it, and so will llama.cpp
    sources = {name: reader.floats(stored) for name, stored in job.names.items()}
    if job.second_segment:
        table, types = (sources[f"embeddings.{kind}_embeddings.weight"].values() for kind in ("word", "token_type"))
        sources["embeddings.word_embeddings.weight"] = in_memory(torch.cat([table, table + (types[1] - types[0])]))
        hparams["vocab_size"] = 2 * job.second_segment
    start = "model." if "embed_tokens.weight" in sources else ""
    weights: Weights = {start + name: partial(deferred, source) for name, source in sources.items()}

    def add_vocabulary(writer: Any) -> None:
        writer.add_tokenizer_model("none")
        writer.add_token_type_count(hparams.get("type_vocab_size") or 1)

    write_gguf(hparams, weights, job.storage, target, report, add_vocabulary)


def _trial(job: EncoderJob, *, on_gpu: bool) -> EncodeRequest:
    """Texts of many lengths, and one that reaches past a sliding window."""
    config = job.checkpoint.config
    count = min(_MOST_TEXTS_ON_A_CPU, max(_FEWEST_TEXTS, _TRIAL_WEIGHTS // job.checkpoint.parameters))
    lengths = [len(_WORDS) - 23 * number % len(_WORDS) for number in range(_TEXTS_ON_A_GPU if on_gpu else count)]
    if isinstance(window := config.get("local_attention") or config.get("sliding_window"), int):
        lengths += [window] if window <= _LONGEST_WINDOW else []
    texts = [" ".join(islice(cycle(_WORDS), start, start + length)) for start, length in enumerate(lengths)]
    return EncodeRequest(texts, "When does the ferry leave?" if job.recipe.task == "rerank" else None, truncate=True)
