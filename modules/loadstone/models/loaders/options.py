"""Every loader's options. Each loader names those that it takes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass

from loadstone.models.memory.budget import parse_size, parse_sizes
from loadstone.models.memory.streaming import parse_percent
from loadstone.options import STRICT, Option, Switch, Whole, on_or_off, option, options_of, parse_values, words
from loadstone.settings import OptionValue

Device = Literal["auto", "gpu", "cpu"]
_GpuSizes = Annotated[str, words(partial(parse_sizes, "gpu_memory"))]
_RamSize = Annotated[str, words(partial(parse_size, "cpu_memory"))]
_Shares = Annotated[str, words(parse_percent)]
_ONLY_AT_START = {"trust_remote_code", "disk_cache_dir", "nvme_offload_dir", "url", "remote"}


@dataclass(frozen=True, config=STRICT)
class LoaderOptions:
    context_length: Whole | None = option(None, "Context length", "Default: what fits, up to 32,768.", (16, 2**24))
    threads: Whole | None = option(None, "CPU threads", "Default: up to one for each physical core.", (1, 1024))
    device: Device = option("auto", "Device", "Default: the GPU, if there is one.")
    precision: Literal["auto", "keep", "8bit", "4bit"] = option(
        "auto", "Precision", "auto rounds the weights only to make them fit."
    )
    gpu_layers: Whole | None = option(None, "GPU layers", "Default: as many as fit. -1 is all.", (-1, 10_000))
    cpu_moe: Annotated[Literal["auto", "on", "off"], BeforeValidator(on_or_off)] = option(
        "auto", "Experts in RAM", "auto: as many as it takes to fit."
    )
    n_cpu_moe: Whole | None = option(None, "Layers with experts in RAM", "Counted from the first.", (0, 10_000))
    auto_devices: Switch = option("off", "Spread over devices", "What one GPU cannot hold goes on.")
    gpu_memory: _GpuSizes | None = option(
        None, "GPU memory", "A cap for each card, such as 10 3500MiB. A bare number is GiB."
    )
    cpu_memory: _RamSize | None = option(None, "RAM", "A cap, such as 16 (GiB) or 900MiB.")
    disk: Switch = option("off", "Overflow to disk", "For what does not fit in memory.")
    percent: _Shares | None = option(None, "Percent", "GPU and RAM shares of weights, cache and activations.")
    compress_weight: Switch = option("off", "Compress weights", "To 4 bits, in groups of 64.")
    pin_weight: Switch = option("on", "Pin weights", "Locked in RAM, they reach a GPU faster.")
    ranks: Whole | None = option(None, "Ranks", "Default: one for each GPU.", (1, 64))
    offload: Literal["auto", "none", "cpu", "nvme"] = option("auto", "Offload", "Default: only as far as needed.")
    dtype: Literal["auto", "fp16", "bf16", "fp32"] = option("auto", "Float type", "Default: as it is stored.")
    quant_type: Literal["nf4", "fp4"] = option("nf4", "4-bit type", "NF4 suits most weights.")
    double_quant: Switch = option("off", "Double quantization", "Saves 0.4 bits a weight.")
    embeddings: Literal["auto", "keep"] = option("auto", "Embeddings and head", "At 4 bits or fewer, auto stores Q8_0.")
    rwkv_strategy: str = option("", "RWKV strategy", "Such as cpu fp32, or cuda fp16i8.")
    base_model: str = option("", "Base model", "A folder or repository with the config.")
    tokenizer: str = option("", "Tokenizer", "A folder or repository to take it from.")
    chat_template: str = option("", "Chat template", "A .jinja file beside the model, or in the models folder.")
    lora: str = option("", "LoRA", "An adapter in the LoRA folder.")
    lora_scale: float = option(1.0, "LoRA scale", "Default: 1. It changes with no reload.", (-100, 100))
    vision: Annotated[Literal["on", "cpu", "off"], BeforeValidator(on_or_off)] = option(
        "on", "Vision", "cpu keeps the picture encoder off the GPU."
    )
    picture_tokens: Whole | None = option(
        None, "Tokens for a picture", "The most, where a model takes any size. Default: 2,048.", (64, 16384)
    )
    speculation: Switch = option("on", "Speculation", "Checks several likely tokens in a step.")
    draft_model: str = option("", "Draft model", "A small relative that guesses ahead.")
    flash_attention: Literal["auto", "on", "off"] = option("auto", "Flash attention", "auto goes by timing it here.")
    cache_type: Literal["f16", "q8_0", "q4_0"] = option("f16", "Cache type", "q8_0 halves the cache's memory.")
    cache_8bit: Switch = option("off", "8-bit cache", "For a model that the lab has calibrated.")
    rope_scaling: Literal["off", "yarn", "linear"] = option("off", "RoPE scaling", "For more than the model's context.")
    rope_scale: float | None = option(None, "RoPE scale", "Default: what the context length needs.", (1, 1024))
    yarn_orig_ctx: Whole | None = option(None, "Context to scale from", "Default: the model's.", (16, 2**24))
    wbits: Whole | None = option(None, "GPTQ bits", "Only a hint: the tensors decide.", (1, 16))
    groupsize: Whole | None = option(None, "GPTQ group size", "Only a hint: the tensors decide.", (-1, 2**20))


def loader_options(*names: str) -> tuple[Option, ...]:
    return options_of(LoaderOptions, *names)


ALL_OPTIONS = options_of(LoaderOptions)
PLACEMENT = loader_options("gpu_layers", "auto_devices", "gpu_memory", "cpu_memory", "disk")
EXPERTS = loader_options("cpu_moe", "n_cpu_moe")
ROPE = loader_options("rope_scaling", "rope_scale", "yarn_orig_ctx")
VISION = loader_options("vision", "picture_tokens")
HINTS = loader_options("wbits", "groupsize")


def resolve_options(
    loader: str, declared: Sequence[Option], inherited: Mapping[str, object], given: Mapping[str, object]
) -> dict[str, OptionValue]:
    """`given` over `inherited`. A given None goes back to the default; inherited ones of other loaders drop out."""
    own = {one.name: inherited[one.name] for one in declared if one.name in inherited}
    hint = " It can be given only on the command line." if given.keys() & _ONLY_AT_START else ""
    return parse_values(declared, {**own, **given}, f"The {loader} loader has no option", hint)
