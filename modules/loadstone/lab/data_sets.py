"""Reads the start of a data set through `datasets`, from the hub or from a local copy."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.files import lowered
from loadstone.models.loaders.repack_cache import source_identity
from loadstone.tasks import Report

# A short name's repository, and the files in it that quantizers draw from.
NAMED = {
    "c4": ("allenai/c4", "en/c4-train.00000-of-01024.json.gz"),
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1/train-*.parquet"),
    "pileval": ("mit-han-lab/pile-val-backup", "val.jsonl.zst"),
    "ptb": (None, "ptb.train.txt"),  # the hub's is a script, which `datasets` no longer runs
}
_COLUMNS = ("text", "sentence", "content")


@dataclass(frozen=True)
class DataSet:
    name: str  # a short name, or a repository's
    copy: Path | None = None

    def __post_init__(self) -> None:
        if self.name.lower() not in NAMED and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name):
            raise LoadstoneError(
                f"'{self.name[:80]}' is not a data set's name. Give {', '.join(NAMED)}, or a repository as owner/name."
            )
        repository, files = self._place
        if self.copy is None and repository is None:
            raise LoadstoneError(f"{self.name} cannot be fetched. Give the folder that holds {files} as --dataset-dir.")
        if self.copy and re.search(r"[*?\[]", str(self.copy)):
            raise LoadstoneError(f"datasets takes the *, ? or [ in {self.copy} for a pattern. Rename the folder.")
        if self.copy and not self._copied_files:
            raise LoadstoneError(f"{self.copy} has no {files or 'files'}. Give the folder of a copy of {self.name}.")

    @property
    def identity(self) -> str:
        return source_identity(self._copied_files, self.name)

    def read(self, characters: int, report: Report) -> list[str]:
        """Stream about that many characters from the data set's start. Call it in a child process."""
        report(f"Reading {self.name}", None)
        documents, total = [], 0
        try:
            for row in map(lowered, self._rows()):
                column = next((name for name in _COLUMNS if name in row), None)
                if column is None or not isinstance(row[column], str | None):
                    raise LoadstoneError(
                        f"{self.name} has no text in a column named {' or '.join(_COLUMNS)}: its columns are "
                        f"{', '.join(row)}. Save a part of it as JSONL or CSV, and give that file."
                    )
                if text := (row[column] or "").strip():
                    documents.append(text)
                    if (total := total + len(text)) >= characters:
                        break
        except LoadstoneError:
            raise
        except Exception as error:  # it raises whatever its readers and the network do
            cure = "Copy it again." if self.copy else "Check its name and the network, or give a --dataset-dir."
            raise LoadstoneError(f"{self.name} cannot be read ({str(error)[:300]}). {cure}") from None
        return documents

    @property
    def _place(self) -> tuple[str | None, str | None]:
        return NAMED.get(self.name.lower(), (self.name, None))

    @property
    def _copied_files(self) -> list[Path]:
        return sorted(filter(Path.is_file, self.copy.glob(self._place[1] or "**/*"))) if self.copy else []

    def _rows(self) -> Any:
        import datasets

        repository, files = self._place
        splits = datasets.load_dataset(str(self.copy or repository), data_files=files, streaming=True)
        return splits.get("train") or next(iter(splits.values()))
