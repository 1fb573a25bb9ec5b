"""KoboldAI's zips: tensor.npy and meta.json. Loadstone saves in this format, with one key of its own."""

import io
import json
import zipfile

import numpy as np

from loadstone.errors import BadFileError
from loadstone.files import decode_text, parse_object
from loadstone.formats.archives import Archive
from loadstone.formats.small_arrays import read_npy
from loadstone.softprompts.soft_prompt import SoftPrompt, checked_embeds

_OWN_KEY, _VERSION = "loadstone", 1


def read_kobold(name: str, archive: Archive) -> SoftPrompt:
    tensor, meta = archive.read("tensor.npy"), archive.read("meta.json")
    if tensor is None:
        raise BadFileError(
            f"{archive.name} has no tensor.npy or adapter_config.json in it, so it is not a soft prompt."
        )
    where = f"meta.json in {archive.name}"
    facts = parse_object(decode_text(meta, where), where) if meta and meta.strip() else {}
    title, author, description = (str(facts.get(key) or "") for key in ("name", "author", "description"))
    supported, own = facts.get("supported") or [], facts.get(_OWN_KEY)
    bases = tuple(str(base) for base in (supported if isinstance(supported, list) else [supported]) if base)
    # The vectors mean the same whatever a later version records beside them.
    provenance = own if isinstance(own, dict) and own.pop("version", None) == _VERSION else {}
    where = f"tensor.npy in {archive.name}"
    prompt_embeds = checked_embeds(read_npy(tensor, where), where, batched=False)
    return SoftPrompt(name, prompt_embeds, title, author, description, bases, provenance)


def kobold_bytes(prompt: SoftPrompt) -> bytes:
    meta = {
        "name": prompt.title or prompt.name,
        **({"author": prompt.author} if prompt.author else {}),
        "supported": list(prompt.base_models),
        "description": prompt.description,
        _OWN_KEY: {"version": _VERSION, **prompt.provenance},
    }
    tensor, packed = io.BytesIO(), io.BytesIO()
    np.save(tensor, np.ascontiguousarray(prompt.prompt_embeds, "<f4"))
    with zipfile.ZipFile(packed, "w") as archive:
        # With no date on the members, the same soft prompt gives the same bytes.
        archive.writestr(zipfile.ZipInfo("tensor.npy"), tensor.getvalue(), zipfile.ZIP_LZMA)
        archive.writestr(zipfile.ZipInfo("meta.json"), json.dumps(meta, indent=2))
    return packed.getvalue()
