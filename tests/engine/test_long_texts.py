"""A text that is tokenized in pieces has the tokens of the whole."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from loadstone.engine.tokenizers.long_texts import encode_in_pieces
from scripts.harness import STARTER

PARTS = ["word", " word", " the", "ing", "  ", "\n", "\n\n", "123", "'s", "?!", "日本語", "é", "🙂", "<|im_end|>", "\t"]


@pytest.mark.parametrize("adds_first_space", [False, True])
def test_pieces_join_to_the_whole(starter_dir, adds_first_space):
    tokenizer = Tokenizer.from_file(str(starter_dir / STARTER / "tokenizer.json"))
    if adds_first_space:  # as SentencePiece does
        tokenizer.normalizer = normalizers.Prepend(" ")

    @settings(max_examples=25)
    @given(st.randoms(use_true_random=True), st.sets(st.sampled_from(PARTS), min_size=4), st.integers(300, 900))
    def check(random, parts, piece_length):
        text, longest = "".join(random.choices(sorted(parts), k=4000)), 0

        def encode(part):
            nonlocal longest
            longest = max(longest, len(part))
            return [1, *tokenizer.encode(part).ids]

        pieces = [*encode_in_pieces(encode, text, piece_length)]
        assert (len(pieces) > 1, longest < piece_length + 5000) == (True, True)
        assert [token for piece in pieces for token in piece] == encode(text)

    check()
