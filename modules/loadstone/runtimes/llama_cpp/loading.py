"""Has llama.cpp load a model, and passes on what it says when something fails."""

import ctypes
import os
import re
import sys

import llama_cpp as llama

from loadstone.errors import LoadError, OutOfMemoryError
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.llama_cpp.params import model_params
from loadstone.tasks import Report

_NO_MEMORY = "(failed|unable) to allocate|out of memory|insufficient memory|Cannot allocate memory|bad_alloc"
_WARNING, _ERROR = 3, 4  # ggml.h's levels; the binding's own table is out of date
logged_errors: list[str] = []


@llama.llama_log_callback  # a process has one, and C holds only its address, so it must outlive every runtime
def on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level in (_WARNING, _ERROR):
        print(line, file=sys.stderr)
    if level == _ERROR:
        logged_errors.append(line)


def load_model(config: LlamaCppConfig, report: Report) -> tuple[llama.llama_model_p, llama.llama_model_params]:
    """Keep the parameters for as long as the model: C holds only addresses in them."""

    def on_progress(fraction: float, _: object) -> bool:
        report("Reading the weights", fraction)
        return True

    logged_errors.clear()
    llama.llama_log_set(on_log, ctypes.c_void_p(0))
    llama.llama_backend_init()
    params = model_params(config)
    params.progress_callback = llama.llama_progress_callback(on_progress)
    if not (model := llama.llama_model_load_from_file(os.fsencode(config.path), params)):
        raise failure(f"llama.cpp cannot load {config.path.name}: {said()}")
    return model, params


def metadata(model: llama.llama_model_p, key: str) -> str:
    """A short value of the file's, as text. Empty if there is none."""
    value = ctypes.create_string_buffer(64)
    llama.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def failure(message: str) -> LoadError:
    if failed := next((line for line in logged_errors if re.search(_NO_MEMORY, line)), None):
        return OutOfMemoryError(message, on_gpu=bool(re.search("cuda|rocm|hip|metal|vulkan", failed.lower())))
    return LoadError(message)


def said() -> str:
    return (logged_errors[0].rstrip(".") if logged_errors else "it gave no reason") + "."
