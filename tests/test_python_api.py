"""`loadstone.load`, as docs/api.md shows it."""

import numpy as np
import psutil
import pytest
from transformers import AutoTokenizer

import loadstone
from tests.support.client import HELLO
from tests.support.data import DATA, TINY_LLAMA, expected, read_json


def test_load_stream_apply_a_soft_prompt_and_close(tmp_path):
    before, reference = {*psutil.Process().children()}, expected("llama-fp16")
    with loadstone.load(TINY_LLAMA, data_dir=tmp_path, context_length=512) as model:

        def reply(prompt=reference["prompt"]):
            return "".join(model.stream(prompt, max_tokens=6, temperature=0))

        assert reference["greedy_text"].startswith(plain := reply())
        model.apply_soft_prompt(DATA / "softprompts" / "kobold-fp32.zip")
        prompted = read_json(DATA / "softprompts" / "expected.json")
        best = AutoTokenizer.from_pretrained(TINY_LLAMA).decode(int(np.argmax(prompted["next_token_logprobs"])))
        assert (steered := reply(prompted["prompt"])).startswith(best)
        model.apply_soft_prompt(None)
        assert reply(prompted["prompt"]) != steered
        next(unfinished := model.stream(HELLO))
        unfinished.close()
        assert (reply(), len(plain) > 5) == (plain, True)
        for prompt, options, words in [
            ("a", {"heat": 1}, "no sampling option heat"),
            (["a"], {}, "Write each message"),
        ]:
            with pytest.raises(loadstone.LoadstoneError, match=words):
                model.stream(prompt, **options)
    assert ({*psutil.Process().children()} <= before, [path.name for path in tmp_path.iterdir()]) == (True, ["cache"])
    with pytest.raises(loadstone.LoadstoneError, match="has been closed"):
        model.stream("a")
    with pytest.raises(loadstone.LoadstoneError, match="no option heat"):
        loadstone.load(TINY_LLAMA, data_dir=tmp_path, heat=1)
