"""The tokenizer inside a GGUF file."""

import ctypes
import os
from pathlib import Path

import llama_cpp as llama

from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from loadstone.errors import LoadError


def read_tokenizer(path: Path) -> Tokenizer:
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), settings)):
        raise LoadError(f"llama.cpp cannot read the tokenizer in {path.name}. Load the model to see why.")
    return GgufTokenizer(model)


def _template(model: llama.llama_model_p, name: bytes | None) -> str | None:
    template = llama.llama_model_chat_template(model, name)
    # RWKV's files hold the name of a format there, not Jinja.
    return template.decode(errors="replace") if template and b"{" in template else None


class GgufTokenizer(Tokenizer):
    def __init__(self, model: llama.llama_model_p) -> None:
        self._pieces: dict[int, bytes] = {}
        self._vocabulary = vocabulary = llama.llama_model_get_vocab(model)
        tokens = range(llama.llama_vocab_n_tokens(vocabulary))
        bos = llama.llama_vocab_bos(vocabulary)
        named = {"bos_token": bos, "eos_token": llama.llama_vocab_eos(vocabulary)}
        kinds = [llama.llama_vocab_get_attr(vocabulary, token) for token in tokens]
        is_world = llama.llama_vocab_type(vocabulary) == llama.LLAMA_VOCAB_TYPE_RWKV
        self.facts = TokenizerInfo(
            control_tokens={self._spelling(t): t for t in tokens if kinds[t] & llama.LLAMA_TOKEN_ATTR_CONTROL},
            named_tokens={name: self._spelling(token) for name, token in named.items() if token in tokens},
            end_tokens=frozenset(token for token in tokens if llama.llama_vocab_is_eog(vocabulary, token)),
            automatic_bos=bos if llama.llama_vocab_get_add_bos(vocabulary) and bos in tokens else None,
            adds_first_space=b"".join(map(self.piece, self.split("a"))) == b" a",
            chat_template=_template(model, None),
            turn_gap="\n\n" if is_world else "\n",
            added_tokens=frozenset(self._spelling(t) for t in tokens if kinds[t] & llama.LLAMA_TOKEN_ATTR_USER_DEFINED),
            tool_template=_template(model, b"tool_use"),
        )

    def split(self, text: str) -> list[int]:
        data, room = text.encode(), len(text) + 8
        while True:
            tokens = (llama.llama_token * room)()
            count = llama.llama_tokenize(self._vocabulary, data, len(data), tokens, room, False, True)
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._find_piece(token)
        return self._pieces[token]

    def _find_piece(self, token: int) -> bytes:
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            count = llama.llama_token_to_piece(self._vocabulary, token, buffer, room, 0, True)
            if count >= 0:
                return buffer.raw[:count]
            room = -count

    def _spelling(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")
