"""RWKV's World tokenizer: the longest match, over bytes. Its vocabulary comes with the `rwkv` package."""

import ast
from collections import defaultdict
from importlib import resources

from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo

_END = "<|endoftext|>"


class WorldTokenizer(Tokenizer):
    def __init__(self) -> None:
        self._pieces: dict[int, bytes] = {}
        listing = (resources.files("rwkv") / "rwkv_vocab_v20230424.txt").read_text("utf-8")
        for line in filter(None, listing.split("\n")):
            token, _, rest = line.partition(" ")
            piece = ast.literal_eval(rest.rpartition(" ")[0])
            self._pieces[int(token)] = piece.encode() if isinstance(piece, str) else piece
        self._tokens = {piece: token for token, piece in self._pieces.items()}
        lengths = defaultdict(set)
        for piece in self._tokens:
            lengths[piece[:2]].add(len(piece))
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        self.facts = TokenizerInfo({_END: 0}, {"eos_token": _END}, frozenset({0}), None, False, None, "\n\n")

    def split(self, text: str) -> list[int]:
        return [token for part in text.split(_END) for token in (0, *self._longest_matches(part.encode()))][1:]

    def piece(self, token: int) -> bytes:
        return self._pieces.get(token, b"") if token else _END.encode()

    def _longest_matches(self, data: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(data):
            candidates = (data[at : at + length] for length in (*self._lengths.get(data[at : at + 2], ()), 1))
            piece = next(piece for piece in candidates if piece in self._tokens)
            tokens.append(self._tokens[piece])
            at += len(piece)
        return tokens
