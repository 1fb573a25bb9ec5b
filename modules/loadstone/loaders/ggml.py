"""The `llama.cpp` loader: GGUF files as they are, and transformers folders once repacked."""

from dataclasses import replace

from loadstone.engine.model import Route
from loadstone.engine.process import run_job
from loadstone.engine.recipes import GgmlRecipe
from loadstone.errors import LoadError
from loadstone.loaders.base import PACKED, Job, Loader, opening
from loadstone.loaders.gguf_source import gguf_source
from loadstone.loaders.memory import WORKING_MEMORY, fit_context, fit_gpu_layers, usable_gpu_memory, wanted_context
from loadstone.loaders.options import (
    BASE_MODEL,
    CONTEXT_LENGTH,
    DEVICE,
    EMBEDDINGS,
    GPU_LAYERS,
    HINTS,
    LORA,
    LORA_SCALE,
    THREADS,
    TOKENIZER,
)
from loadstone.tasks import Report


def can_offload(job: Job) -> bool:
    """Whether this build of llama.cpp finds a GPU. It may be one that we cannot see, through Vulkan."""
    return run_job(_ask_llama_cpp, "llama.cpp", job.task)


def _ask_llama_cpp(_: Report) -> bool:
    import llama_cpp

    return bool(llama_cpp.llama_supports_gpu_offload())


def plan_ggml(job: Job, offloads: bool | None = None) -> Route:
    job.require("ggml")
    entry, gpus = job.entry, job.hardware.gpus
    requested_context = job.options.get("context_length")
    wanted_context(entry, requested_context)  # refused now, not after a repack
    asked = job.options.get("gpu_layers")
    insists = job.device == "gpu" or bool(asked)
    if job.device == "cpu" and asked and not job.settings.force_cpu:
        raise LoadError("gpu_layers asks for the GPU, and device for the CPU. Unset one of them.")
    wants_gpu = job.device != "cpu" and asked != 0 and bool(gpus or insists)
    on_gpu = wants_gpu and (can_offload(job) if offloads is None else offloads)
    notes = []
    if wants_gpu and not on_gpu:
        why = "this llama.cpp was built without GPU support (the Models tab says why)" if gpus else "there is no GPU"
        if insists and (gpus or asked != -1):  # -1 means all that can go there
            raise LoadError(f"It cannot run on a GPU: {why}. Unset gpu_layers and device to use the CPU.")
        notes.append(f"It runs on the CPU: {why}.")

    source = gguf_source(job)
    size = source.size
    separate = usable_gpu_memory([gpu for gpu in gpus if gpu.kind != "metal"]) if on_gpu else 0
    spare = job.hardware.free_memory + separate - WORKING_MEMORY - size
    context, context_notes = fit_context(entry, requested_context, 2, spare)
    layers, device = 0, "CPU"
    if on_gpu:
        layers = int(asked) if asked is not None else fit_gpu_layers(entry, size, context, gpus) if gpus else -1
        device = " and ".join(gpu.name for gpu in gpus) or "GPU"
        if 0 <= layers < entry.layers:
            device = f"{device} and CPU" if layers else "CPU"
            if asked is None:
                notes.append(f"{layers} of its {entry.layers} layers fit in the GPU's memory. The CPU runs the rest.")
    # A reply on a CPU goes at the speed of memory, which huge pages raise. A mapped file cannot have them.
    huge_pages = job.hardware.huge_pages and layers == 0 and spare >= size + 2 * context * entry.cache_values_per_token
    recipe = GgmlRecipe(source.path, job.tokenizer, context, job.threads, layers, device, copy_weights=huge_pages)
    route = job.route("ggml", f"llama.cpp, {source.summary}", recipe, [*notes, *source.notes, *context_notes])
    return replace(route, environment={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if huge_pages else {})


LLAMA_CPP = Loader(
    "llama.cpp",
    "GGUF files, and float, GPTQ or AWQ folders after a repack. The fastest on a CPU.",
    (CONTEXT_LENGTH, THREADS, GPU_LAYERS, DEVICE, TOKENIZER, BASE_MODEL, LORA, LORA_SCALE, EMBEDDINGS, *HINTS),
    plan_ggml,
    opening("gguf", "float", *PACKED),
    ("ggml",),
)
