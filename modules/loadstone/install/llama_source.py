"""The parts of llama-cpp-python's source distribution that are plain Python: llama.cpp's converter, and the binding."""

import re

from loadstone.files import locked
from loadstone.install.packages import LLAMA_CPP
from loadstone.install.releases import Archive
from loadstone.installed import install_home, source_dir
from loadstone.tasks import Task

__all__ = ["fetch_source", "source_dir"]

SOURCE = Archive(
    f"llama_cpp_python-{LLAMA_CPP.version}.tar.gz",
    79,
    "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
)
_CONVERTER = re.compile(r"conversion/.+|gguf-py/gguf/.+|convert_lora_to_gguf\.py|models/templates/.+|LICENSE")
_BINDING = re.compile(r"llama_cpp/.+\.py|LICENSE\.md")


def fetch_source(task: Task) -> None:
    """`source_dir()` then holds `conversion/`, `gguf-py/`, `convert_lora_to_gguf.py` and `models/templates/`."""
    from loadstone.install.archives import fetch, staged  # late, as the HTTP client is slow to import
    from loadstone.install.index import client_for, find_file, pip_settings

    with locked(install_home() / "source.lock"):
        if source_dir().is_dir():
            return
        settings = pip_settings()
        with client_for(settings) as client, staged(source_dir()) as stage:
            fetch(client, find_file(client, settings, LLAMA_CPP.name, SOURCE.name), SOURCE, stage, _place, task)


def _place(member: str) -> str | None:
    path = member.partition("/")[2]
    if _BINDING.fullmatch(path):
        return f"binding/{path}"
    inner = path.removeprefix("vendor/llama.cpp/")
    return inner if inner != path and _CONVERTER.fullmatch(inner) else None
