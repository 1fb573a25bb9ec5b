"""One conversion, from end to end: the check, and then the whole model."""

from functools import partial
from pathlib import Path

import torch

from loadstone.converter.check import TOLERANCE, difference
from loadstone.converter.experts import with_usual_experts
from loadstone.converter.hparams import converter_hparams
from loadstone.converter.job import TESTED_TYPES, ConverterJob
from loadstone.converter.library import Weights, config_of, deferred
from loadstone.converter.sources import SourceReader
from loadstone.converter.writing import write_gguf
from loadstone.errors import BadFileError, OutOfMemoryError
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.tasks import Report


@torch.no_grad()
def convert(job: ConverterJob, target: Path, report: Report) -> None:
    reader, checkpoint = SourceReader(job.checkpoint), job.checkpoint
    weights: Weights = {name: partial(deferred, reader.floats(stored)) for name, stored in job.names.items()}
    weights = with_usual_experts(weights, job.config["model_type"])
    hparams_of = partial(converter_hparams, architecture=job.architecture, wrapper=checkpoint.config)
    report("Checking the conversion against transformers", None)
    try:
        off_by = difference(job.config, weights, hparams_of, target)
    except Exception as error:
        if is_passing(error):
            raise
        if job.config["model_type"] not in TESTED_TYPES:  # those are trusted even if no cut of them can be run
            raise UnmappableError(f"a trial on its first layers failed ({brief(error)})") from None
    else:
        if not off_by <= TOLERANCE:
            raise UnmappableError(f"on its first layers, llama.cpp differs from transformers by {off_by:.0%}")
    try:
        hparams = hparams_of(config_of(job.config))
        if checkpoint.scaled == "mxfp4":  # GGUF has the same blocks, and the converter moves them
            hparams["quantization_config"] = {"quant_method": "mxfp4"}
            for name, stored in job.names.items():
                if stored not in checkpoint.tensors:
                    del weights[name]
                    for part in ("_blocks", "_scales"):
                        weights[name + part] = partial(deferred, reader.stored(stored + part))
        head: Weights = {name: partial(deferred, reader.floats(name)) for name in job.head_names}
        try:
            write_gguf(hparams, weights | head, job.storage, target, report, job.add_vocabulary)
        except Exception as error:
            if is_passing(error) or not head:
                raise
            write_gguf(hparams, weights, job.storage, target, report, job.add_vocabulary)  # a head only adds speed
    except Exception as error:
        if is_passing(error):
            raise
        raise UnmappableError(f"llama.cpp's converter failed ({brief(error)})") from None


def is_passing(error: Exception) -> bool:
    """Whether the disk, the memory or a damaged file is at fault, and not the converter."""
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError)  # some converters want files beside the weights
    return isinstance(error, BadFileError | MemoryError | OutOfMemoryError) or "can't allocate memory" in str(error)


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(":. ")
