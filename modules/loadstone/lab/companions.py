"""The files that go with a transformers model's weights."""

import shutil
from pathlib import Path

from loadstone.files import read_text
from loadstone.runtimes.configs import TorchConfig

_OF_THE_TOKENIZER = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.*",
)  # fmt: skip
_OF_THE_MODEL = ("generation_config.json", "*.py", "LICENSE*", "NOTICE*")


def copy_companions(runtime_config: TorchConfig, target: Path) -> None:
    """The source's own, as libraries change a tokenizer when they save it."""
    files = {
        path.name: path
        for folder, patterns in (
            (runtime_config.folder, _OF_THE_MODEL),
            (runtime_config.tokenizer.folder, _OF_THE_TOKENIZER),
        )
        for pattern in patterns
        for path in folder.glob(pattern)
        if path.is_file()
    }
    for name, path in (files | {"tokenizer.json": runtime_config.tokenizer.definition}).items():
        if name.endswith(".json"):  # transformers takes no BOM
            (target / name).write_text(read_text(path), encoding="utf-8")
        else:
            shutil.copyfile(path, target / name)
