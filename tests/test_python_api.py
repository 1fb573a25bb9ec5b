"""`loadstone.load`, as docs/api.md shows it."""

import io
import zipfile

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import loadstone
from tests.support.client import HELLO
from tests.support.data import DATA, TINY_LLAMA, expected


def carried_on(text, rows):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(TINY_LLAMA), AutoTokenizer.from_pretrained(TINY_LLAMA)
    tokens = tokenizer.encode(text)
    inputs = torch.cat([torch.tensor(rows), model.float().get_input_embeddings()(torch.tensor(tokens))])
    written = model.generate(inputs_embeds=inputs[None], max_new_tokens=6, do_sample=False)[0].tolist()
    return tokenizer.decode(tokens + written, skip_special_tokens=True).removeprefix(text)


def test_load_stream_apply_a_soft_prompt_and_close(tmp_path):
    before, reference = {*psutil.Process().children()}, expected("llama-fp16")
    with loadstone.load(TINY_LLAMA, data_dir=tmp_path, context_length=512) as model:

        def reply(prompt=reference["prompt"]):
            return "".join(model.stream(prompt, max_tokens=6, temperature=0))

        assert reference["greedy_text"].startswith(plain := reply())
        with zipfile.ZipFile(soft_prompt := DATA / "softprompts" / "kobold-fp32.zip") as archive:
            rows = np.load(io.BytesIO(archive.read("tensor.npy")))
        model.apply_soft_prompt(soft_prompt)
        assert (steered := reply("The")) == carried_on("The", rows)
        model.apply_soft_prompt(None)
        assert steered != reply("The") == carried_on("The", rows[:0])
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
