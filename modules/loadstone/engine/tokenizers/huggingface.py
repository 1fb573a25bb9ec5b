"""A transformers folder's tokenizer, run by the `tokenizers` library alone."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from loadstone.errors import BadFileError
from loadstone.files import read_object, read_text

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path  # holds the tokenizer's config and the chat template
    definition: Path  # a tokenizer.json: the folder's own, or one converted from its older files


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, files: TokenizerFiles) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(read_text(files.definition))
        except Exception as error:  # the library raises nothing narrower
            raise BadFileError(f"tokenizer.json cannot be used ({error}). Download it again.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_object(files.folder / "special_tokens_map.json", optional=True)
        config |= {k: v for k, v in read_object(files.folder / "tokenizer_config.json", optional=True).items() if v}
        named = _named_tokens(config)
        self._add_listed_tokens(config, named)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.size = max(self._tokenizer.get_vocab(with_added_tokens=False).values(), default=-1) + 1

        decoder = self._tokenizer.decoder.__getstate__().decode() if self._tokenizer.decoder else ""
        self._byte_of = _byte_level_alphabet() if '"ByteLevel"' in decoder else None
        self._has_byte_tokens = '"ByteFallback"' in decoder
        self._anchor = self.split("a")
        self._pieces: dict[int, bytes] = {}

        wrapped = self._tokenizer.encode("a")
        eos = self._tokenizer.token_to_id(named.get("eos_token", ""))
        templates = _chat_templates(files.folder, config)
        self.facts = TokenizerInfo(
            control_tokens={token.content: number for number, token in self._added.items() if token.special},
            named_tokens=named,
            end_tokens=frozenset() if eos is None else frozenset({eos}),
            automatic_bos=wrapped.ids[0] if wrapped.special_tokens_mask[:1] == [1] else None,
            adds_first_space=b"".join(map(self.piece, self._anchor)) == b" a",
            chat_template=templates.get("default", next(iter(templates.values()), None)),
            added_tokens=frozenset(token.content for token in self._added.values() if not token.special),
            tool_template=templates.get("tool_use"),
        )

    def definition(self) -> dict[str, Any]:
        """As the library would save it, with the tokens that only the config lists."""
        return dict(json.loads(self._tokenizer.to_str()))

    def split(self, text: str) -> list[int]:
        # Of the library's calls, only the batch ones let other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._find_piece(token)
        return self._pieces[token]

    def _find_piece(self, token: int) -> bytes:
        spelling: str | None = self._tokenizer.id_to_token(token)
        if spelling is None:  # models pad their embedding tables past the vocabulary
            return b""
        if token in self._added and (self._added[token].special or self._byte_of):
            return spelling.encode()
        if self._byte_of and all(letter in self._byte_of for letter in spelling):
            return bytes(self._byte_of[letter] for letter in spelling)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token specially, so decode this one behind another.
        before: str = self._tokenizer.decode(self._anchor, skip_special_tokens=False)
        both: str = self._tokenizer.decode([*self._anchor, token], skip_special_tokens=False)
        return both[len(before) :].encode()

    def _add_listed_tokens(self, config: dict[str, Any], named: dict[str, str]) -> None:
        """Tokens that only the config lists count too, as they do in transformers."""
        present = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if token["content"] not in present:
                self._tokenizer.add_tokens(
                    [tokenizers.AddedToken(token["content"], **{f: token[f] for f in _FLAGS if f in token})]
                )
                present.add(token["content"])
        for spelling in named.values():
            if spelling not in present and self._tokenizer.token_to_id(spelling) is not None:
                self._tokenizer.add_special_tokens([spelling])


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    values = {
        key: v.get("content") if isinstance(v, dict) else v for key, v in config.items() if key.endswith("_token")
    }
    return {key: value for key, value in values.items() if isinstance(value, str)}


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """By name."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if files["default"].is_file():
        return {name: read_text(path) for name, path in files.items() if path.is_file()}
    template = (read_object(folder / "chat_template.json", optional=True) | config).get("chat_template")
    named = (
        {item["name"]: item["template"] for item in template} if isinstance(template, list) else {"default": template}
    )
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: printable ones stand for themselves, and the rest follow from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}
