"""A folder's tokenizer, for an encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import normalizers

from loadstone.engine.encoding.encoder import Frame
from loadstone.errors import BadFileError
from loadstone.files import read_text


class HuggingFaceFraming:
    def __init__(self, tokenizer: tokenizers.Tokenizer, *, lowercase: bool) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if lowercase:
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            )
        self.single, self.pair = _frame_of(tokenizer.encode("a")), _frame_of(tokenizer.encode("a", "b"))

    @classmethod
    def read(cls, definition: Path, *, lowercase: bool) -> Self:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(read_text(definition))
        except Exception as error:  # the library raises nothing narrower
            raise BadFileError(f"tokenizer.json cannot be used ({error}). Download it again.") from None
        return cls(tokenizer, lowercase=lowercase)

    def split(self, texts: Sequence[str], *, plain: bool = False) -> list[list[int]]:
        self._tokenizer.encode_special_tokens = plain
        return [one.ids for one in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]


def _frame_of(sample: tokenizers.Encoding) -> Frame:
    ids, types = tuple(sample.ids), sample.type_ids
    first, second = ([at for at, owner in enumerate(sample.sequence_ids) if owner == text] for text in (0, 1))
    if not second:
        return Frame(ids[: first[0]], (), ids[first[-1] + 1 :])
    between = slice(first[-1] + 1, second[0])
    first_keeps = types[between].count(0) if types[second[0]] else None
    return Frame(ids[: first[0]], ids[between], ids[second[-1] + 1 :], first_keeps)
