"""What makes llama.cpp faster where there is memory to spare: a multi-token head, another attention, longer steps."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from loadstone.engine.runtime import CPU_STEP, LONG_CPU_STEP
from loadstone.engine.tuning.attention import AttentionChoice
from loadstone.errors import LoadError
from loadstone.install.packages import LLAMA_CPP
from loadstone.models.catalog.entry import Shape
from loadstone.models.catalog.layer_cache import LayerCache
from loadstone.models.loaders.base import LoadContext
from loadstone.models.loaders.gguf_source import GgufSource
from loadstone.models.memory.footprint import Weights, ggml_working, weights_of
from loadstone.models.memory.ggml_fit import GgmlFit
from loadstone.runtimes.configs import HEAD_STEP, HEAD_TOKENS
from loadstone.units import MIB

# Of GGUFs, and then of folders. Some other architectures keep a head in the file, and llama.cpp has no graph for it.
_WITH_HEADS = ("deepseek2", "glm4moe", "qwen35", "qwen35moe", "qwen3next", "qwen3_5_text", "qwen3_5_moe_text")
_ENOUGH_CONTEXT = 16_384  # a head may cost what there is beyond that
_LONGEST_CONTEXT, _MOST_LOGITS = 32_768, 32  # as a head's working memory is reckoned
_TRIAL_CONTEXT, _TRIAL_WORKING = 2304, 512 * MIB  # of the context in which attention is timed
_SHARE_FOR_LONG_STEPS = 1 / 8  # of the RAM that is left

Refit = Callable[..., GgmlFit]  # from a context, weights and layers, and perhaps `state_copies`


@dataclass(frozen=True)
class Speed:
    fit: GgmlFit
    notes: tuple[str, ...] = ()
    head: bool = False
    long_steps: bool = False
    attention: AttentionChoice | None = None


def has_head(architecture: str | None, sizes: Mapping[str, int], layers: Sequence[LayerCache]) -> bool:
    return architecture in _WITH_HEADS and f"blk.{len(layers)}.nextn.eh_proj.weight" in sizes


def with_speed(
    context: LoadContext, source: GgufSource, weights: Weights, fit: GgmlFit, refit: Refit, *, may_take_long_steps: bool
) -> Speed:
    layers, speed = tuple(fit.cache.layers), Speed(fit)
    if (
        has_head(context.entry.text_type or context.entry.architecture, source.sizes, layers)
        and context.options.get("speculation") != "off"
        and not context.draft
    ):
        contents = _with_head(source.sizes, layers, context.entry.shape)
        if larger := _as_fast(partial(refit, context, *contents, state_copies=1 + HEAD_TOKENS), fit, _ENOUGH_CONTEXT):
            speed = Speed(larger, ("Its multi-token head drafts for it.",), head=True)
        else:
            speed = Speed(fit, ("Its multi-token head is left out, as there is no room for it.",))
    elif choice := _attention_choice(context, source, fit):
        plain = partial(refit, replace(context, options={**context.options, "flash_attention": "off"}), weights, layers)
        if choice.is_faster_without and (larger := _as_fast(plain, fit, fit.plan.context_length)):
            speed = Speed(larger, ("Flash attention is off, as this model was measured to be faster without it here.",))
        speed = replace(speed, attention=choice)
    return _with_long_steps(speed, context.entry.shape) if may_take_long_steps else speed


def _as_fast(make: Callable[[], GgmlFit], usual: GgmlFit, enough_context: int) -> GgmlFit | None:
    """None if it would push weights off a GPU or out of RAM."""
    with suppress(LoadError):
        fit = make()
        if (
            not (fit.plan.overdrawn or fit.plan.at("disk").total)
            and fit.offload.layers >= usual.offload.layers
            and fit.offload.n_cpu_moe <= usual.offload.n_cpu_moe
            and fit.plan.context_length >= min(usual.plan.context_length, enough_context)
        ):
            return fit
    return None


def _with_head(
    sizes: Mapping[str, int], layers: tuple[LayerCache, ...], shape: Shape
) -> tuple[Weights, tuple[LayerCache, ...]]:
    """It is a block of attention behind the last one, and goes where that goes."""
    last, own = len(layers) - 1, dict[str, int]()
    for name, size in sizes.items():
        _, number, rest = name.split(".", 2) if name.startswith("blk.") else ("", "0", "")
        own[name] = 0 if int(number) > last else size
        if int(number) > last:
            own[f"blk.{last}.head{number}_{rest}"] = size
    working = HEAD_STEP * (3 * shape.inner + 4 * shape.hidden_size + _LONGEST_CONTEXT) + _MOST_LOGITS * shape.vocab_size
    own[f"blk.{last}.head_working"] = 4 * working
    widest, final = max(layers, key=lambda layer: layer.per_token), layers[-1]
    final = replace(final, keys=final.keys + widest.keys, values=final.values + widest.values)
    return weights_of(own), (*layers[:-1], final)


def _attention_choice(context: LoadContext, source: GgufSource, fit: GgmlFit) -> AttentionChoice | None:
    """None unless it is left to us, and a trial has room beside the model."""
    cache, plan, used = fit.cache, fit.plan, [share for share in fit.plan.shares if share.total]
    if (cache.flash_attention, cache.cache_type) != ("auto", "f16") or plan.context_length < _TRIAL_CONTEXT:
        return None
    needed = sum(replace(cache, sequences=1).sizes(_TRIAL_CONTEXT, True)) + _TRIAL_WORKING
    if plan.at("disk").total or context.draft or any(share.spare < needed for share in used):
        return None
    subject = (
        source.path,
        sum(source.sizes.values()),
        [share.name for share in used],
        context.threads,
        LLAMA_CPP.version,
    )
    return AttentionChoice(context.settings.measurement_dir, repr(subject))


def _with_long_steps(speed: Speed, shape: Shape) -> Speed:
    """A long step may have to be given up, and a recurrent state or a window cannot go back."""
    fit, plan, ram = speed.fit, speed.fit.plan, speed.fit.plan.at("cpu")
    working = partial(ggml_working, shape, fit.cache, plan.context_length, False)
    more = working(LONG_CPU_STEP) - working(CPU_STEP)
    if more > ram.spare * _SHARE_FOR_LONG_STEPS or any(one.state or one.window for one in fit.cache.layers):
        return speed
    shares = tuple(replace(one, working=one.working + more) if one is ram else one for one in plan.shares)
    return replace(speed, fit=replace(fit, plan=replace(plan, shares=shares)), long_steps=True)
