"""Has GPTQModel quantize a model, and keeps only what belongs in the result."""

import json
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gptqmodel
import torch
from safetensors import safe_open

from loadstone.errors import LoadstoneError
from loadstone.files import read_object, write_object
from loadstone.formats.weight_files import reads_in_place
from loadstone.lab.staging import beside, copy_companions
from loadstone.lab.workers.awq_search import RESULTS_NAME, follow_search
from loadstone.lab.workers.shards import half_type, write_config, write_shards
from loadstone.process.oom import explaining_oom
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.loading import Builder, choose_device
from loadstone.tasks import Report, with_time_left


def quantize(
    runtime_config: TorchConfig,
    method: str,
    settings: Mapping[str, Any],
    samples: list[list[int]],
    folder: Path,
    report: Report,
) -> list[str]:
    torch.set_num_threads(runtime_config.threads)
    device, device_name, notes = choose_device(runtime_config, runtime_config.placement.main)
    (work := beside(folder, "gptqmodel")).mkdir()
    os.chdir(work)  # it writes logs there
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # its progress bars would bury the cause of a failure
    report("Reading the weights", None)
    source = _plain_folder(runtime_config, work / "source")
    # It can leave the weights on disk only if transformers renames none of them, and finds that out only as it saves.
    names = {name for name, _ in Builder(runtime_config, torch.float32, whole=True).skeleton().named_parameters()}
    is_lazy = names <= runtime_config.checkpoint.tensors.keys()
    config = (gptqmodel.GPTQConfig if method == "gptq" else gptqmodel.AWQConfig)(
        bits=settings["bits"],
        group_size=settings["group_size"],
        desc_act=settings["act_order"],
        sym=settings["symmetric"],
        device=str(device),
        offload_to_disk=is_lazy,
        offload_to_disk_path=str(work / "offload"),
    )
    dtype = getattr(torch, runtime_config.cpu_dtype if device.type == "cpu" else runtime_config.dtype)
    try:
        with explaining_oom():
            model = gptqmodel.GPTQModel.load(
                str(source), config, dtype=dtype, trust_remote_code=runtime_config.trust_remote_code
            )
            layers = model.model.config.get_text_config().num_hidden_layers
            progress = with_time_left(report, f"Quantizing it on the {device_name}")
            progress("", 0)

            def tell(layer_idx: int, submodule_finalized: bool) -> None:
                if not submodule_finalized:
                    progress("", min(1, (layer_idx + 1) / layers))

            model.layer_callback = tell
            found = follow_search(model.model) if method == "awq" else None
            model.quantize([{"input_ids": tokens, "attention_mask": [1] * len(tokens)} for tokens in samples])
            report("Saving it", None)
            model.save(str(work / "saved"))
    except Exception as error:  # it raises whatever its model classes do
        if isinstance(error, LoadstoneError) or (isinstance(error, OSError) and error.errno):
            raise
        traceback.print_exc()
        raise LoadstoneError(
            f"GPTQModel could not quantize it ({type(error).__name__}: {str(error)[:300]}). Try another method."
        ) from None
    _keep(work / "saved", half_type(runtime_config.dtype), folder)
    if found:
        torch.save(found, folder / RESULTS_NAME)
    if found:
        return [*notes, f"Its search's scales and clips are in {RESULTS_NAME}."]
    return [*notes]


def _plain_folder(runtime_config: TorchConfig, scratch: Path) -> Path:
    """GPTQModel takes one folder with standard names. It would also run any kernels that the config names."""
    config = runtime_config.checkpoint.config
    with suppress(ValueError, FileNotFoundError):
        is_plain = json.loads((runtime_config.folder / "config.json").read_text("utf-8")) == config
        is_whole = (
            reads_in_place(runtime_config.entry_file, runtime_config.folder)
            and runtime_config.tokenizer.folder == runtime_config.folder
        )
        if is_plain and is_whole and "_implementation" not in str(config):
            return runtime_config.folder
    builder = Builder(runtime_config, getattr(torch, runtime_config.dtype), whole=True)
    model, unused = builder.build("cpu", builder.state())
    builder.notes_on(unused)
    model.save_pretrained(scratch)
    copy_companions(runtime_config, scratch)
    return scratch


def _keep(saved: Path, dtype: torch.dtype, folder: Path) -> None:
    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for path in sorted(saved.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    tensor = file.get_tensor(name)
                    own = torch.float16 if name.endswith(".scales") else dtype
                    yield name, tensor.to(own) if tensor.dtype == torch.float32 else tensor

    write_shards(tensors(), folder)
    config = read_object(saved / "config.json")
    quantization = config["quantization_config"]
    # The rest tells how the work was laid out on this machine, with its paths.
    quantization["meta"] = {key: value for key, value in quantization["meta"].items() if key in ("quantizer", "uri")}
    write_config(config, dtype, quantization, folder)
    write_object(folder / "quantize_config.json", quantization)
