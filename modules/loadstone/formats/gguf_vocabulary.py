"""A tokenizer.json in GGUF's terms, for a file that other programs are to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf
from gguf import TokenType

from loadstone.formats.mapping.rules import UnmappableError

AddVocabulary = Callable[[gguf.GGUFWriter], None]

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


@dataclass(frozen=True)
class GgufVocabulary:
    spellings: Sequence[str]
    kinds: Sequence[TokenType]
    merges: Sequence[tuple[str, str]]
    is_byte_level: bool  # or else SentencePiece's kind
    values: Mapping[str, int | bool | str] = field(default_factory=dict)  # by their keys under "tokenizer."
    splitter: str = "default"  # llama.cpp's name for how a text is cut into words

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self.is_byte_level else "llama")
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list(self.spellings)
        writer.add_token_types(self.kinds)
        if self.is_byte_level:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # llama.cpp joins the pair whose result scores best, so the earlier a merge, the higher its score
            ranks = {left + right: rank for rank, (left, right) in reversed([*enumerate(self.merges)])}
            writer.add_token_scores([-float(ranks.get(one, len(self.merges))) for one in self.spellings])
        for key, value in self.values.items():
            add: Any = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string}[type(value)]
            add(f"tokenizer.{key}", value)


def from_definition(
    definition: Mapping[str, Any], rows: int, named: Mapping[str, str], values: Mapping[str, int | bool | str]
) -> GgufVocabulary:
    """`rows` is the length of the model's embedding table, which may be padded past the vocabulary."""
    model = definition["model"]
    is_byte_level = "ByteLevel" in str(definition.get("decoder"))
    if model.get("type") != "BPE" or not (is_byte_level or model.get("byte_fallback")):
        raise UnmappableError("its tokenizer is neither byte-level BPE nor SentencePiece's BPE with bytes")
    tokens = {number: (spelling, TokenType.NORMAL) for spelling, number in model["vocab"].items()}
    for spelling in () if is_byte_level else (f"<0x{byte:02X}>" for byte in range(256)):
        if spelling in model["vocab"]:
            tokens[model["vocab"][spelling]] = spelling, TokenType.BYTE
    for added in definition.get("added_tokens", ()):
        if added["special"]:
            tokens[added["id"]] = added["content"], TokenType.CONTROL
        else:  # llama.cpp looks for these in the text as it is
            text = added["content"] if is_byte_level else added["content"].replace("▁", " ")
            tokens[added["id"]] = text, TokenType.USER_DEFINED
    listed = [tokens.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(rows)]
    numbers = {spelling: number for number, (spelling, _) in enumerate(listed)}
    ids = {f"ggml.{key}_token_id": numbers[named[name]] for name, key in _NAMED.items() if named.get(name) in numbers}
    merges = [(left, right) for left, right in model["merges"]]
    return GgufVocabulary(
        [one for one, _ in listed], [kind for _, kind in listed], merges, is_byte_level, {**ids, **values}
    )
