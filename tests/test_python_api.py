"""`loadstone.load` and `loadstone.Studio`, as the manual shows them."""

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
from tests.support.training import REPLY, TOPICS
from tests.support.warm_start import forking_children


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


@pytest.mark.slow
def test_sweep_evaluate_and_use_what_was_trained(tmp_path):
    before = {*psutil.Process().children()}
    folders = {f"{name}_dir": tmp_path / name for name in ("data", "softprompt", "lora")}
    records = [{"prompt": f"What is {topic}?", "response": REPLY} for topic in TOPICS]
    with forking_children(), loadstone.Studio(TINY_LLAMA, **folders) as studio:
        runs = studio.sweep("a", records, kind=["deep", "lora"], vectors=np.int64(4), steps=20, held_out=2, threads=1)
        assert [(run.name, run.error) for run in runs] == [("a-deep", ""), ("a-lora", "")]
        table = studio.evaluate(runs)
        # The engine, on llama.cpp, finds the losses that the trainer did on PyTorch.
        wanted = {"Nothing": runs[0].loss_without} | {run.name: run.loss for run in runs}
        assert {row.name: row.loss for row in table.rows} == pytest.approx(wanted, abs=0.03)
        table.save_csv(tmp_path / "table.csv")
        table.save_plot(tmp_path / "plot.svg")
        assert (tmp_path / "table.csv").read_text("utf-8").startswith("\ufeffname,kind,context_tokens")
        assert ">a-lora<" in (tmp_path / "plot.svg").read_text("utf-8")
        for data, options, words in [
            (records, {"seed": [0, 1]}, "call sweep"),
            (records, {"learning_rate": 10**5}, "diverged"),
            ([1, 2], {}, "a list of records"),
            (records, {"document": "a.txt"}, "learnt alone"),
        ]:
            with pytest.raises(loadstone.LoadstoneError, match=words):
                studio.train("b", data, **options)
    with pytest.raises(loadstone.LoadstoneError, match="has been closed"):
        studio.evaluate(runs)
    with loadstone.load(TINY_LLAMA, lora="a-lora", **folders) as model:
        pieces = model.stream([{"role": "user", "content": "What is it?"}], temperature=0, max_tokens=20)
        assert "".join(pieces).startswith(REPLY)
    assert {*psutil.Process().children()} <= before
