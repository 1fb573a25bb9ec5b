"""Compiles DeepSpeed's NVMe reader. torch keeps the result, so only the first time is slow."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from deepspeed.ops.op_builder import AsyncIOBuilder, PinMemoryBuilder
from torch.utils.cpp_extension import get_default_build_root

from loadstone.files import locked, safe_file_name

_PRIVATE_NAMES = re.compile(rb"\bc_(library_name|block_size|io_queue_depth)\b")  # which several of its files define


def build_nvme_reader() -> None:
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # ninja is there
    # A folder of our own, as these builds differ from DeepSpeed's, and one for each environment.
    cache = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root = cache / "loadstone" / safe_file_name(sys.prefix)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(root)
    with locked(root / "building"):
        # torch marks a build with a file, and would wait for ever on one that a killed build has left.
        for mark in root.glob("*/lock"):
            mark.unlink()
        for builder in (PinMemoryBuilder(), AsyncIOBuilder()):
            _load_as_one_file(builder, root / f"{builder.name}-source")


def _load_as_one_file(builder: Any, folder: Path) -> None:
    """Nearly all the time goes on torch's headers, which each of a dozen files would read again."""
    sources = [Path(builder.deepspeed_src_path(source)) for source in builder.sources()]
    headers = [path for one in builder.include_paths() for path in Path(builder.deepspeed_src_path(one)).glob("*.h")]
    texts = {path.name: b"#pragma once\n" + path.read_bytes() for path in headers}  # they have no guards
    texts["whole.cpp"] = b"\n".join(
        _PRIVATE_NAMES.sub(rb"\g<0>_%d" % number, path.read_bytes()) for number, path in enumerate(sources)
    )
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        if not (path := folder / name).exists() or path.read_bytes() != text:  # a new time would cause a new build
            path.write_bytes(text)
    builder.sources, builder.include_paths = lambda: [str(folder / "whole.cpp")], lambda: [str(folder)]
    try:
        builder.load(verbose=False)
    except RuntimeError:  # another release's files may not go together
        type(builder)().load(verbose=False)
