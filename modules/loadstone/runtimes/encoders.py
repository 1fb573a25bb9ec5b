"""From a runtime config to a running embedding or rerank model. Each backend is imported only where it is needed."""

import time
from functools import partial

from loadstone.engine.encoding.encoder import GGML_STEPS, Encoder, EncodeRequest, FramingTokenizer
from loadstone.engine.encoding.huggingface import HuggingFaceFraming
from loadstone.engine.encoding.worker import Pipeline
from loadstone.engine.runtime import FloatArray
from loadstone.formats.sentence_transformers import Recipe
from loadstone.imports import quick_imports
from loadstone.runtimes.configs import LlamaCppConfig, TorchConfig
from loadstone.tasks import Report

EncoderConfig = LlamaCppConfig | TorchConfig

_FEWEST_ROUNDS, _MOST_ROUNDS, _TRIAL_SECONDS = 2, 5, 1.5  # the first round only shows how slowly a runtime warms up


def open_encoder(config: EncoderConfig, recipe: Recipe, report: Report) -> tuple[Encoder, FramingTokenizer]:
    if isinstance(config, LlamaCppConfig):
        from loadstone.runtimes.llama_cpp.encoder import GgufFraming, LlamaCppEncoder

        encoder = LlamaCppEncoder(config, recipe, GGML_STEPS["gpu" if config.gpu_layers else "cpu"], report)
        if config.tokenizer is None:
            return encoder, GgufFraming(encoder.model)
        return encoder, HuggingFaceFraming.read(config.tokenizer.definition, lowercase=recipe.lowercase)
    report("Starting PyTorch", None)
    with quick_imports():
        from loadstone.runtimes.torch.encoder import TorchEncoder

    on_torch = TorchEncoder(config, recipe, report)
    return on_torch, HuggingFaceFraming(on_torch.tokenizer, lowercase=recipe.lowercase)


def try_encoder(
    config: EncoderConfig, recipe: Recipe, request: EncodeRequest, report: Report
) -> tuple[FloatArray, float]:
    """What it makes of a request, and the seconds that this takes at best."""
    pipeline, times = Pipeline(partial(open_encoder, config, recipe), recipe, report), list[float]()
    while len(times) < _FEWEST_ROUNDS or (len(times) < _MOST_ROUNDS and sum(times) < _TRIAL_SECONDS):
        started = time.perf_counter()
        values = pipeline.run(request).values
        times.append(time.perf_counter() - started)
    return values, min(times)
