import io
import zipfile

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.client import prompt_logprobs
from tests.support.data import TOKENS, mean_difference


def embeddings(folder):
    weights = load_file(folder / "model.safetensors")
    return next(w for name, w in weights.items() if name.endswith(("embed_tokens.weight", "wte.weight"))).astype("f4")


def assert_rows_equal_their_tokens(server, folder, tolerance):
    """The loaded model has the embeddings of `folder`."""
    name = f"rows-of-{folder.name}"
    write_kobold(server.home / "softprompts" / f"{name}.zip", embeddings(folder)[TOKENS[:8]])
    found = prompt_logprobs(server, TOKENS[8:40], soft_prompt=name)
    assert mean_difference(found, prompt_logprobs(server, TOKENS[:40])[8:]) < tolerance
    assert mean_difference(found, prompt_logprobs(server, TOKENS[8:40])) > 2 * tolerance


def npy_bytes(rows, dtype=np.float32, order="C"):
    saved = io.BytesIO()
    np.save(saved, np.array(rows, dtype, order=order))
    return saved.getvalue()


def write_kobold(path, rows, meta=None, *, folder="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(folder + "tensor.npy", rows if isinstance(rows, bytes) else npy_bytes(rows))
        if meta is not None:
            archive.writestr(folder + "meta.json", meta)
    return path


def write_control_vector(path, tensors, architecture="controlvector"):
    """As llama.cpp's cvector-generator lays one out."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_int32("controlvector.layer_count", len(tensors))
    for name, values in tensors.items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
