"""Plans a copy of a model as GPTQ, AWQ or bitsandbytes weights."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from loadstone.errors import LoadstoneError, WorkerError
from loadstone.formats.blocks import find_blocks
from loadstone.formats.packed.bits import WIDTHS
from loadstone.formats.weight_files import reads_in_place
from loadstone.lab.corpus import Corpus
from loadstone.lab.options import DEFAULT_QUANT_TYPE, SAMPLING, LabOptions
from loadstone.lab.sources import already_quantized, context_for, layerwise_config
from loadstone.lab.staging import CopyPlan, copy_companions
from loadstone.lab.texts import Draw, Texts, plan_draw
from loadstone.lab.workers import run_worker
from loadstone.models.loaders.base import LoadContext
from loadstone.models.loaders.quantized import EIGHT_BIT, FOUR_BIT
from loadstone.models.loaders.weight_formats import float_weights
from loadstone.models.manager import ModelManager
from loadstone.runtimes.configs import TorchConfig

_GROUP_SIZES = {"gptq": (128, 64, 32, 16, 256, 512, 1024), "awq": (128, 64, 32, 16)}  # the kernels', best first


@dataclass(frozen=True)
class SearchResults:
    """llm-awq's file of scales and clips."""

    name: str
    data: bytes


class TorchCopies:
    def __init__(self, models: ModelManager, texts: Texts) -> None:
        self._models, self._texts = models, texts

    def plan(
        self,
        context: LoadContext,
        method: str,
        options: Mapping[str, Any],
        corpus: Corpus,
        results: SearchResults | None,
    ) -> CopyPlan:
        if context.entry.kind in ("gguf", "rwkv"):
            raise LoadstoneError(
                f"{method} needs a transformers folder with float weights, which {context.entry.name} is not."
            )
        if context.entry.kind != "float":
            raise already_quantized(context)
        if method in ("8bit", "4bit"):
            return self._bitsandbytes(context, method, options)
        bits = options.get("bits", LabOptions.bits)
        if bits not in (allowed := WIDTHS if method == "gptq" else (4,)):
            raise LoadstoneError(f"The kernels for {method} take {' or '.join(map(str, allowed))} bits, not {bits}.")
        if results:
            return self._from_results(context, options, results)
        context.require("gptqmodel")
        group_size, draw = _group_size(context, method, options.get("group_size")), plan_draw(context, corpus, options)
        settings = {"bits": bits, "group_size": group_size, "act_order": options.get("act_order") == "on"}
        settings["symmetric"] = options.get("symmetric", "on" if method == "gptq" else "off") == "on"
        label = f"{method.upper()}-{bits}bit"
        if group_size > 0:
            label += f"-g{group_size}"
        runtime_config, size = layerwise_config(context), _size(context, bits)
        # It keeps finished layers on disk, and computes in float32 on a CPU.
        extra = 3 * size
        if not reads_in_place(runtime_config.entry_file, runtime_config.folder):
            extra += context.entry.size
        make = partial(self._search, context, runtime_config, method, settings, draw)
        return CopyPlan(label, settings, size, extra, make, draw.record)

    def _bitsandbytes(self, context: LoadContext, method: str, options: Mapping[str, Any]) -> CopyPlan:
        loader = EIGHT_BIT if method == "8bit" else FOUR_BIT
        own = context_for(self._models, context.entry.name, {**options, "context_length": 16}, context.task, loader)
        runtime_config = self._models.planner.prepare(own).runtime_config
        assert isinstance(runtime_config, TorchConfig)
        make = self._maker(context, runtime_config, "bitsandbytes_saving.quantize")
        if loader is EIGHT_BIT:
            return CopyPlan("8bit", {}, _size(context, 8), 0, make)
        quant_type = options.get("quant_type", DEFAULT_QUANT_TYPE)
        settings = {"quant_type": quant_type, "double_quant": options.get("double_quant") == "on"}
        return CopyPlan(quant_type.upper(), settings, _size(context, 4), 0, make)

    def _from_results(self, context: LoadContext, options: Mapping[str, Any], results: SearchResults) -> CopyPlan:
        if idle := [option.name for option in SAMPLING if option.name in options]:
            raise LoadstoneError(f"Applying search results takes no samples. Unset {', '.join(idle)}.")
        if options.get("symmetric") == "on":
            raise LoadstoneError("llm-awq's search is for weights with zero points. Unset symmetric.")
        usual = _group_size(context, "awq", options.get("group_size"))  # the clips tell, if there are any
        settings = {"search_results": results.name, "digest": hashlib.sha256(results.data).hexdigest()[:16]}
        settings |= {"group_size": options["group_size"]} if "group_size" in options else {}
        arguments = results.name, results.data, usual, "group_size" in options
        make = self._maker(context, layerwise_config(context), "awq_results.apply", *arguments)
        return CopyPlan("AWQ-4bit", settings, _size(context, 4), 0, make)

    def _search(
        self,
        context: LoadContext,
        runtime_config: TorchConfig,
        method: str,
        settings: Mapping[str, Any],
        draw: Draw,
        folder: Path,
    ) -> list[str]:
        samples = self._texts.samples(context, draw)
        make = self._maker(context, runtime_config, "gptqmodel_run.quantize", method, settings, samples)
        try:
            return [*draw.corpus.notes, *make(folder)]
        except WorkerError as error:  # when one of its threads fails, it ends the process
            why = str(error).rpartition("\n")[2]
            raise LoadstoneError(f"GPTQModel could not quantize it ({why}). Try another method.") from None

    def _maker(
        self, context: LoadContext, runtime_config: TorchConfig, function: str, *arguments: object
    ) -> Callable[[Path], list[str]]:
        def make(folder: Path) -> list[str]:
            where = context.settings.model_dirs[0], "--model-dir"
            notes: list[str] = run_worker(
                self._models.warm_worker, context.task, where, function, runtime_config, *arguments, folder
            )
            copy_companions(runtime_config, folder)
            return notes

        return make


def _size(context: LoadContext, bits: int) -> int:
    weights = float_weights(context.checkpoint, context.entry.precision or "float32")
    return weights.outer + sum(float_weights(context.checkpoint, "float16").blocks) * (bits + 1) // 16


def _group_size(context: LoadContext, method: str, wanted: int | None) -> int:
    checkpoint = context.checkpoint
    blocks = find_blocks({name: info.elements for name, info in checkpoint.plain.items()})
    shapes = [checkpoint.plain[name].shape for names in blocks.values() for name in names if name.endswith(".weight")]
    in_features = sorted({shape[not checkpoint.stores_linears_transposed] for shape in shapes if len(shape) == 2})
    fitting = [size for size in _GROUP_SIZES[method] if not any(length % size for length in in_features)]
    if method == "gptq":
        fitting.append(-1)  # no groups
    if fitting and wanted in (None, *fitting):
        return wanted or fitting[0]
    cure = f"Use {' or '.join(map(str, fitting[:2]))}." if fitting else "No size fits this model: use another method."
    if odd := [length for length in in_features if (wanted or 16) > 0 and length % (wanted or 16)]:
        raise LoadstoneError(
            f"Groups of {wanted or 16} do not divide the rows of {context.entry.name}, which are {odd[0]:,} long. "
            f"{cure}"
        )
    raise LoadstoneError(f"The kernels for {method} do not take a group_size of {wanted}. {cure}")
