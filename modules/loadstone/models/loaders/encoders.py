"""Plans for embedding and rerank models. Each goes whole into one place: a GPU that has the room, or else RAM."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from loadstone.converter.encoder_job import ENCODER_VERSION, EncoderJob, measured_speedup
from loadstone.engine.encoding.encoder import GGML_STEPS, TORCH_STEPS
from loadstone.errors import BadFileError, LoadError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.gguf_types import SUMMARY_KEY, Storage
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.sentence_transformers import Recipe, read_recipe
from loadstone.formats.tensors import TYPE_BYTES
from loadstone.install.packages import LLAMA_CPP
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.gguf_encoders import gguf_recipe
from loadstone.models.loaders.base import LoadContext, UnsuitableError
from loadstone.models.loaders.memory_budget import NoRoomError, budget_of, check_room, torch_budget_of
from loadstone.models.loaders.repack_cache import plan_conversion, source_identity, unmappable
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.footprint import GGML_PROGRAM, TORCH_PROGRAM
from loadstone.models.plan import LoadPlan
from loadstone.runtimes.configs import LlamaCppConfig, TorchConfig
from loadstone.runtimes.placement import MemoryPlan, Place, Placement, Share
from loadstone.units import MIB

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
ENCODER_LOADERS = ("auto", "llama.cpp", *_DTYPES)
ENCODER_OPTIONS = ("context_length", "threads", "device")
KIND_NAMES = {"generate": "a language model", "embed": "an embedding model", "rerank": "a rerank model"}
_USUAL_CONTEXT = 8192  # as OpenAI's take. Some could read 32,768 tokens, which would set gigabytes aside
_CLEAR_GAIN = 1.1  # PyTorch takes more memory and longer to start, so it has to be that much faster
_CAUSAL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "50000", "KMP_BLOCKTIME": "1"}  # the chat's model shares these cores


@dataclass(frozen=True)
class _Placed:
    place: Place
    name: str  # of the device, for people
    memory: MemoryPlan
    notes: list[str]


def plan_encoder(context: LoadContext) -> LoadPlan:
    entry, recipe = context.entry, _recipe(context.entry)
    if entry.kind == "gguf":
        plan = _plan_gguf(context, recipe)
    elif context.loader == "auto":
        plan = _plan_fastest(context, recipe)
    else:
        plan = (_plan_torch if context.loader in _DTYPES else _plan_converted)(context, recipe)
    idle = [
        f"{name} has no effect on {KIND_NAMES[entry.task]}." for name in context.options if name not in ENCODER_OPTIONS
    ]
    return replace(plan, notes=(*plan.notes, *recipe.notes, *idle), environment=_BRIEF_SPINNING)


def _recipe(entry: ModelEntry) -> Recipe:
    assert entry.task != "generate"
    try:
        return read_recipe(entry.path, entry.task, entry.checkpoint.tensors) if entry.checkpoint else gguf_recipe(entry)
    except BadFileError as error:
        raise LoadError(f"{entry.name} cannot be loaded. {error}") from None


def _plan_fastest(context: LoadContext, recipe: Recipe) -> LoadPlan:
    def on_torch(why: str) -> LoadPlan:
        return replace(_plan_torch(context, recipe), reason=f"PyTorch is used, not llama.cpp. {why}")

    has_torch = "torch" not in (*context.unavailable, *context.pending)
    lacks_gpu = not (context.ggml_reaches_gpu or "ggml" in context.pending)
    if has_torch and lacks_gpu and _torch_config(context)[1].place != "cpu":
        return on_torch("This llama.cpp was built without GPU support, and PyTorch can use the GPU.")
    try:
        plan = _plan_converted(context, recipe)
    except NoRoomError:
        raise
    except UnsuitableError as why:
        return on_torch(str(why))
    config = plan.runtime_config
    assert isinstance(config, LlamaCppConfig)
    if (speedup := measured_speedup(config.path, config.device)) is None:
        return replace(plan, reason="llama.cpp takes the least memory, and starts soonest.")
    if has_torch and speedup > _CLEAR_GAIN:
        return on_torch(f"In a trial on this machine, it was {speedup:.1f} times as fast.")
    return replace(
        plan, reason=f"In a trial on this machine, llama.cpp ran at {1 / speedup:.1f} times PyTorch's speed."
    )


def _plan_gguf(context: LoadContext, recipe: Recipe) -> LoadPlan:
    config, placed = _ggml_config(context, sum(context.entry.gguf_sizes.values()), recipe)
    plan = context.make_plan("ggml", f"llama.cpp, {context.entry.precision}", config, placed.notes, placed.memory)
    return replace(plan, recipe=recipe, reason="GGUF is llama.cpp's own format.")


def _plan_converted(context: LoadContext, recipe: Recipe) -> LoadPlan:
    context.require("ggml")
    checkpoint, storage = context.checkpoint, Storage(context.hardware.fast_bf16)
    try:
        job = EncoderJob(_torch_config(context)[0], recipe, storage)
        converted = job.converted_recipe
    except UnmappableError as why:
        raise unmappable(why) from None
    config, placed = _ggml_config(context, job.size, recipe)
    sources = [*context.entry.files, *sorted(context.entry.path.glob("tokenizer*.json"))]  # the check covers them too
    name = source_identity(sources, checkpoint.config, recipe, storage, ENCODER_VERSION, LLAMA_CPP.version)
    conversion = plan_conversion(context, f"{name}.gguf", job.size, lambda *_: None, "converter")
    config = replace(config, path=conversion.path, tokenizer=context.tokenizer)
    if conversion.path.is_file():
        summary = read_gguf_header(conversion.path).metadata[SUMMARY_KEY]
    else:
        summary = "repacked"
        context.require("converter", "torch")
    plan = context.make_plan("ggml", f"llama.cpp, {summary}", config, placed.notes, placed.memory)
    return replace(plan, recipe=converted, conversions=(replace(conversion, write=partial(job.write, config)),))


def _plan_torch(context: LoadContext, recipe: Recipe) -> LoadPlan:
    context.require("torch")
    config, placed = _torch_config(context)
    dtype, notes = config.cpu_dtype if placed.place == "cpu" else config.dtype, placed.notes
    if dtype not in ("float32", context.entry.precision):
        notes = [*notes, f"The weights are stored as {context.entry.precision}, and are rounded to {dtype}."]
    return replace(context.make_plan("torch", f"PyTorch, {dtype}", config, notes, placed.memory), recipe=recipe)


def _ggml_config(context: LoadContext, weights: int, recipe: Recipe) -> tuple[LlamaCppConfig, _Placed]:
    context.require("ggml")
    entry, length = context.entry, _context_length(context)
    wants_gpu = context.device != "cpu"
    if context.device == "gpu" and not context.ggml_reaches_gpu:
        raise LoadError("It cannot run on a GPU: llama.cpp finds none. Unset device to use the CPU.")
    is_causal = entry.architecture in _CAUSAL_TYPES
    in_steps = is_causal and (entry.kind != "gguf" or recipe.has_own_head or recipe.pooling == ("lasttoken",))

    def needs(on_gpu: bool) -> tuple[int, int, int]:
        step = GGML_STEPS["gpu" if on_gpu else "cpu"]
        size = max(length, step)
        at_once = step if in_steps else size
        cache = 2 * size * sum(layer.per_token for layer in entry.cache) if is_causal else 0
        return weights, cache, _working(entry, at_once, 4) + 6 * at_once * size  # and the mask, in 32 and 16 bits

    budget, notes = budget_of(context, GGML_PROGRAM, use_gpus=wants_gpu and context.ggml_reaches_gpu)
    if wants_gpu and context.hardware.gpus and not context.ggml_reaches_gpu:
        notes.append("It runs on the CPU: this llama.cpp was built without GPU support (the Models tab says why).")
    placed = _place(context, budget, needs, notes)
    if wants_gpu and context.ggml_reaches_gpu and not context.hardware.gpus:  # one that only llama.cpp sees
        placed = replace(placed, name="GPU")
    cards = range(len(context.hardware.gpus))
    config = LlamaCppConfig(
        path=entry.path,
        tokenizer=None,
        context_length=length,
        threads=context.threads,
        gpu_layers=0 if placed.name == "CPU" else -1,
        device=placed.name,
        copy_weights=False,
        gpu_split=tuple(int(card == placed.place) for card in cards) if cards[1:] and placed.place != "cpu" else (),
    )
    return config, placed


def _torch_config(context: LoadContext) -> tuple[TorchConfig, _Placed]:
    entry, length, parameters = context.entry, _context_length(context), context.checkpoint.parameters
    budget, notes = torch_budget_of(context, TORCH_PROGRAM, use_gpus=context.device != "cpu")
    cpu_dtype = gpu_dtype = _DTYPES.get(context.loader) or entry.precision or "float32"
    # Without bfloat16 instructions a CPU computes faster in float32, which loses nothing.
    is_fast = cpu_dtype == "bfloat16" and context.hardware.fast_bf16
    if context.loader not in _DTYPES and not is_fast and 8 * parameters <= budget.rooms["cpu"]:
        cpu_dtype = "float32"

    def needs(on_gpu: bool) -> tuple[int, int, int]:
        value_bytes = TYPE_BYTES[gpu_dtype if on_gpu else cpu_dtype]
        at_once = max(length, TORCH_STEPS["gpu" if on_gpu else "cpu"])
        return parameters * value_bytes, 0, _working(entry, at_once, value_bytes) + value_bytes * at_once * length

    placed = _place(context, budget, needs, notes)
    assert context.tokenizer is not None
    config = TorchConfig(
        folder=entry.path,
        entry_file=entry.path / entry.chosen[0],
        checkpoint=context.checkpoint,
        strict=False,
        tokenizer=context.tokenizer,
        context_length=length,
        threads=context.threads,
        dtype=gpu_dtype,
        cpu_dtype=cpu_dtype,
        device="cpu" if placed.place == "cpu" and context.hardware.gpus else context.device,
        expected_gpu=None if placed.place == "cpu" else placed.name,
        trust_remote_code=context.settings.trust_remote_code,
        placement=Placement(placed.place),
    )
    return config, placed


def _place(
    context: LoadContext, budget: Budget, needs: Callable[[bool], tuple[int, int, int]], notes: list[str]
) -> _Placed:
    """`needs` gives the bytes of its weights, its cache and its working memory, on a GPU or not."""
    place = budget.main
    if context.device == "gpu" and place == "cpu" and context.hardware.gpus:
        raise LoadError("No GPU has room for it beside the loaded models. Unset device, or unload one of them.")
    if context.device != "gpu" and place != "cpu" and sum(needs(True)) > budget.rooms[place]:
        place = "cpu"
    if place == "cpu" and context.device == "auto" and context.hardware.gpus and not notes:
        notes = ["It runs on the CPU, because no GPU has room for it beside the loaded models."]
    shares = {one: Share(one, budget.names[one], budget.rooms[one]) for one in (place, "cpu")}
    shares[place] = Share(place, budget.names[place], budget.rooms[place], *needs(place != "cpu"), holds="all of it")
    memory = MemoryPlan(tuple(shares.values()), _context_length(context), budget.program)
    notes = [*notes, *check_room(context, memory, budget, "Lower context_length, or choose a smaller model.")]
    return _Placed(place, "CPU" if place == "cpu" else budget.names[place], memory, notes)


def _working(entry: ModelEntry, tokens: int, value_bytes: int) -> int:
    return tokens * (3 * entry.shape.inner + 8 * entry.shape.hidden_size) * value_bytes + 16 * MIB


def _context_length(context: LoadContext) -> int:
    entry, asked = context.entry, int(context.options.get("context_length", 0))
    if asked > (entry.context_length or asked):
        raise LoadError(f"{entry.name} reads up to {entry.context_length:,} tokens. Lower context_length, or unset it.")
    return asked or min(entry.context_length or _USUAL_CONTEXT, _USUAL_CONTEXT)
