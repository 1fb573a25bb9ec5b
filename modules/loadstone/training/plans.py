"""Chooses how a model is held for training. llama.cpp and most packed kernels have no backward pass."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from loadstone.engine.runtime import Adapter, FloatArray, Span
from loadstone.errors import LoadError
from loadstone.formats.tensors import TYPE_BYTES
from loadstone.models.loaders.adapters import prepare_adapter
from loadstone.models.loaders.base import PACKED, LoadContext
from loadstone.models.loaders.gguf_source import prepare_gguf, tokenizer_source
from loadstone.models.loaders.options import PLACEMENT
from loadstone.models.loaders.pytorch import plan_torch
from loadstone.models.loaders.quantized import plan_bitsandbytes
from loadstone.models.loaders.weight_formats import DTYPES, WeightFormat
from loadstone.models.memory.budget import make_budget
from loadstone.models.plan import LoadPlan
from loadstone.process.parent import run_job
from loadstone.runtimes.configs import LlamaCppConfig, TokenizerSource, TorchConfig
from loadstone.runtimes.opening import open_runtime
from loadstone.runtimes.placement import Place
from loadstone.tasks import Report
from loadstone.units import format_bytes

_PROBE = "The old bridge crosses the river just below the mill, and on market days it is crowded with carts."


@dataclass(frozen=True)
class GgufWeights:
    """For transformers' GGUF reader, with what llama.cpp makes of one text, to check that reader by."""

    path: Path
    dtype: str
    cpu_dtype: str
    device: str
    expected_gpu: str | None
    probe_tokens: list[int]
    probe_logits: FloatArray


@dataclass(frozen=True)
class TrainingLoadPlan:
    weights: TorchConfig | GgufWeights
    tokenizer: TokenizerSource
    adapter: Adapter | None
    summary: str
    notes: tuple[str, ...]
    threads: int
    context_length: int
    end_tokens: frozenset[int]
    free_memory: int  # beside the weights


def _check_trainable(context: LoadContext, precision: str) -> None:
    entry = context.entry
    context.require("torch")
    if entry.kind == "rwkv":
        raise LoadError(
            f"{entry.name} runs on the rwkv package, which has no backward pass. Train on its transformers version: "
            "the result applies to both."
        )
    if entry.kind == "gguf" and len(entry.files) > 1:
        raise LoadError("transformers cannot read a split GGUF. Join it with `llama-gguf-split --merge`.")
    if precision not in ("auto", *(possible := _possible(context))):
        raise LoadError(
            f"{entry.name} cannot be held as {precision}. Set precision to auto or {' or '.join(possible)}."
        )


def plan_training(
    context: LoadContext, precision: str, chat_loader: str, *, for_lora: bool = False
) -> TrainingLoadPlan:
    _check_trainable(context, precision)
    if for_lora:
        context.require("peft")
    entry = context.entry
    gpu = context.hardware.torch_gpus[0] if context.hardware.torch_gpus and context.device != "cpu" else None
    unusable: dict[Place, int] = {index: 0 for index, one in enumerate(context.hardware.gpus) if one.torch_problem}
    budget = make_budget(context.hardware, unusable, 0, use_gpus=gpu is not None)
    free = budget.rooms[budget.main]
    # A backward pass needs all of the model on one device, wherever the chat has it.
    placement = {option.name for option in PLACEMENT}
    context = replace(context, options={k: v for k, v in context.options.items() if k not in placement})
    candidates = [precision] if precision != "auto" else _best_first(context, gpu is not None, chat_loader)
    if for_lora and not (candidates := [one for one in candidates if one != "packed"]):
        raise LoadError("PEFT cannot put a LoRA on packed layers. Set precision to auto, which unpacks them.")
    # A quarter more than the weights is left for the backward pass, unless nothing smaller remains.
    weight_format = next((one for one in candidates if _size(context, one) * 5 // 4 <= free), candidates[-1])
    size = _size(context, weight_format)
    if size > free:
        raise LoadError(
            f"Training needs {format_bytes(size)} for the weights of {entry.name} as {weight_format}, and "
            f"{format_bytes(max(free, 0))} is free{f' on the {gpu.name}' if gpu else ''}. Unload the chat's model"
            f"{', or set device to cpu' if gpu else ''}, or choose a smaller one."
        )
    notes: tuple[str, ...] = ()
    if weight_format != candidates[0]:
        notes = (f"The model is held as {weight_format}, because {candidates[0]} does not fit in memory.",)
    runtime_config: TorchConfig | GgufWeights
    if entry.kind == "gguf":
        runtime_config = _gguf_weights(context, DTYPES[weight_format], gpu.name if gpu else None)
        summary = f"PyTorch, {entry.precision} unpacked to {DTYPES[weight_format]} by transformers' GGUF reader"
    else:
        load_plan = _torch_plan(context.for_text(), weight_format)
        assert isinstance(load_plan.runtime_config, TorchConfig)
        runtime_config, summary = load_plan.runtime_config, load_plan.summary
    return TrainingLoadPlan(
        runtime_config,
        tokenizer_source(context),
        None if for_lora else prepare_adapter(context, runtime_config),  # the new one will take its place
        summary,
        notes,
        context.threads,
        entry.context_length or 2**20,
        entry.end_tokens,
        free - size,
    )


def _possible(context: LoadContext) -> tuple[str, ...]:
    kind = context.entry.kind
    if kind in ("8bit", "4bit"):
        return (kind,)
    return "fp32", "bf16", "fp16", *(("packed",) if kind in PACKED else ("8bit", "4bit") if kind == "float" else ())


def _best_first(context: LoadContext, on_gpu: bool, chat_loader: str) -> list[str]:
    possible = _possible(context)
    if chat_loader in ("8bit", "4bit") and chat_loader in possible:
        return [chat_loader]  # so that it learns the model that it will be used with
    # A CPU is several times faster in float32. On a GPU, only weights that are stored so gain from it.
    wide = not on_gpu or context.entry.precision == "float32"
    order = (*(("fp32",) if wide else ()), _half(context) if on_gpu else "bf16", "packed", "4bit")
    return [weight_format for weight_format in order if weight_format in possible] or list(possible)


def _half(context: LoadContext) -> str:
    """float16 is finer and runs on every card, but only a model that was saved in it is known not to overflow it."""
    config = context.entry.checkpoint.config if context.entry.checkpoint else {}
    stated = config.get("dtype") or config.get("torch_dtype")
    return "fp16" if (context.entry.precision if context.entry.kind == "float" else stated) == "float16" else "bf16"


def _size(context: LoadContext, weight_format: str) -> int:
    if weight_format in DTYPES:
        return (context.entry.parameters or 0) * TYPE_BYTES[DTYPES[weight_format]]
    if weight_format == "packed":  # two codes in a byte, or one, with scales and zero points
        return (context.entry.parameters or 0) * (5 if context.checkpoint.bits <= 4 else 9) // 8 + _table_bytes(context)
    return (context.entry.parameters or 0) * int(weight_format[0]) // 8 + _table_bytes(context)


def _table_bytes(context: LoadContext) -> int:
    """The embeddings and the head stay floats."""
    return 4 * max(info.elements for info in context.checkpoint.plain.values())


def _torch_plan(context: LoadContext, weight_format: str) -> LoadPlan:
    if weight_format in DTYPES:
        return plan_torch(context, WeightFormat(DTYPES[weight_format], DTYPES[weight_format]))
    if weight_format == "packed":
        label = f"{context.entry.precision} unpacked a layer at a time"
        return plan_torch(
            context,
            WeightFormat(DTYPES[_half(context)], "float32", label, 5 if context.checkpoint.bits <= 4 else 9),
            unpack_on_use=True,
        )
    return plan_bitsandbytes(context, int(weight_format[0]))


def _gguf_weights(context: LoadContext, dtype: str, gpu: str | None) -> GgufWeights:
    context.require("ggml")
    path = prepare_gguf(context)
    context.task.report("Trying the model on llama.cpp")
    runtime_config = LlamaCppConfig(path, context.tokenizer, 128, context.threads, 0, "CPU", copy_weights=False)
    tokens, logits = run_job(partial(_probe, runtime_config), "llama.cpp", context.task)
    return GgufWeights(path, dtype, "float32" if gpu else dtype, context.device, gpu, tokens, logits)


def _probe(runtime_config: LlamaCppConfig, _: Report) -> tuple[list[int], FloatArray]:
    runtime, tokenizer = open_runtime(runtime_config, lambda *_: None)
    tokens = tokenizer.encode(_PROBE)[:64]
    return tokens, runtime.run([Span(0, 0, tokens, len(tokens))])[0]
