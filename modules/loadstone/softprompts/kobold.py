"""KoboldAI's zips: tensor.npy and meta.json. Loadstone saves in this format, with one key of its own."""

import io
import zipfile

import numpy as np

from loadstone.errors import BadFileError
from loadstone.files import decode_text
from loadstone.formats.archives import Archive
from loadstone.formats.small_arrays import read_npy
from loadstone.softprompts.about import about_json, described
from loadstone.softprompts.soft_prompt import SoftPrompt, checked_embeds


def read_kobold(name: str, archive: Archive) -> SoftPrompt:
    tensor, meta = archive.read("tensor.npy"), archive.read("meta.json")
    if tensor is None:
        raise BadFileError(
            f"{archive.name} has no tensor.npy or adapter_config.json in it, so it is not a soft prompt."
        )
    where = f"tensor.npy in {archive.name}"
    prompt = SoftPrompt(name, checked_embeds(read_npy(tensor, where), where, batched=False))
    where = f"meta.json in {archive.name}"
    return described(prompt, decode_text(meta or b"", where), where)


def kobold_bytes(prompt: SoftPrompt) -> bytes:
    prompt.check_shallow(f"save for KoboldAI. Export it {'for PEFT' if prompt.kv_shape else 'as GGUF'}")
    tensor, packed = io.BytesIO(), io.BytesIO()
    np.save(tensor, np.ascontiguousarray(prompt.prompt_embeds, "<f4"))
    with zipfile.ZipFile(packed, "w") as archive:
        # With no date on the members, the same soft prompt gives the same bytes.
        archive.writestr(zipfile.ZipInfo("tensor.npy"), tensor.getvalue(), zipfile.ZIP_LZMA)
        archive.writestr(zipfile.ZipInfo("meta.json"), about_json(prompt))
    return packed.getvalue()
