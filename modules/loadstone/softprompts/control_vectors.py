"""llama.cpp's control vectors: a GGUF file whose tensor `direction.N` is added to the output of layer N, from 0."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import safe_file_name
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.softprompts.about import OWN_KEY, about_json, described
from loadstone.softprompts.soft_prompt import SoftPrompt, check_in_range

_ARCHITECTURE, _ABOUT = "controlvector", f"{OWN_KEY}.about"
_DIRECTION = re.compile(r"direction\.0*([1-9]\d{0,2})(\D.*)?")  # several for one layer add up
_WIDEST = 2**16


def read_control_vector(name: str, file: str, data: bytes) -> SoftPrompt:
    with TemporaryDirectory() as folder:
        (path := Path(folder, f"{safe_file_name(Path(file).stem)}.gguf")).write_bytes(data)
        header = read_gguf_header(path)
    if (architecture := header.metadata.get("general.architecture", _ARCHITECTURE)) != _ARCHITECTURE:
        raise BadFileError(
            f"{file} is a model or a LoRA for {architecture}, not a control vector. Put it in the folder for those."
        )
    shapes = {tensor.shape for tensor in header.tensors.values()}
    if [*map(len, shapes)] != [1] or not 0 < (width := shapes.pop()[0]) <= _WIDEST:
        raise BadFileError(f"{file} must hold directions of one length, each in one dimension. Download it again.")
    by_layer: dict[int, np.ndarray] = {}
    for key, tensor in header.tensors.items():
        if not (found := _DIRECTION.fullmatch(key)) or tensor.kind != "F32":
            raise BadFileError(
                f"{file} holds {key} as {tensor.kind}. A control vector has only direction.1 and up, as F32."
            )
        direction = np.frombuffer(data, "<f4", width, header.data_start + tensor.offset)
        check_in_range(direction, f"{key} in {file}")
        by_layer[int(found[1])] = by_layer.get(int(found[1]), 0) + direction
    directions = np.zeros((max(by_layer), width), np.float32)
    for layer, direction in by_layer.items():
        directions[layer - 1] = direction
    prompt = SoftPrompt(name, directions, is_control_vector=True)
    return described(prompt, str(header.metadata.get(_ABOUT, "")), f"{_ABOUT} in {file}")


def control_vector_bytes(prompt: SoftPrompt) -> bytes:
    if not prompt.is_control_vector:
        raise LoadstoneError(f"{prompt.name} is a {prompt.kind}, and GGUF holds a control vector. Export it for PEFT.")
    with TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "vector.gguf"), _ARCHITECTURE)
        writer.add_int32(f"{_ARCHITECTURE}.layer_count", len(prompt.prompt_embeds))
        writer.add_string(_ABOUT, about_json(prompt))
        for layer, direction in enumerate(prompt.prompt_embeds, 1):
            writer.add_tensor(f"direction.{layer}", np.ascontiguousarray(direction, "<f4"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
