"""The text that a job is given: files, chats, a data set, or else what the model writes itself."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from loadstone.chat.documents import read_document
from loadstone.lab.data_sets import DataSet
from loadstone.message import Message
from loadstone.settings import Limits
from loadstone.training.data_files import holds_records, read_dataset
from loadstone.training.examples import Dataset
from loadstone.units import format_names

Document = str | tuple[Message, ...]


@dataclass(frozen=True)
class Corpus:
    name: str = "text that the model wrote"
    documents: tuple[Document, ...] = ()
    data_set: DataSet | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of_files(cls, files: Sequence[tuple[str, bytes]], limits: Limits) -> Self:
        documents, notes = list[Document](), list[str]()
        for name, data in files:
            if holds_records(name, data):
                records = cls.of_examples(read_dataset(name, data))
                documents += records.documents
                notes += records.notes
            else:
                text, remark = read_document(name, data, limits)
                documents.append(text)
                notes += filter(None, [remark])
        return cls(format_names([name for name, _ in files], 3), tuple(documents), None, tuple(notes))

    @classmethod
    def of_examples(cls, data: Dataset) -> Self:
        return cls(data.name, tuple(one.text or one.turns for one in data.examples), None, data.notes)

    @classmethod
    def of_data_set(cls, data_set: DataSet) -> Self:
        return cls(data_set.name, data_set=data_set)

    @property
    def is_given(self) -> bool:
        return bool(self.documents or self.data_set)

    @property
    def digest(self) -> str:
        """A hash of the content, to tell two texts of one name apart."""
        content = self.data_set.identity if self.data_set else ascii(self.documents)
        return hashlib.sha256(content.encode()).hexdigest()[:16]
