"""Real models, against transformers."""

import shutil

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from scripts.harness import STARTER
from tests.support.client import chat, prompt_logprobs
from tests.support.data import mean_difference, outside, read_json
from tests.support.models import transformers_logprobs
from tests.support.warm_start import run_command

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_auto_runs_it_on_llama_cpp_as_transformers_would(start_server, starter_dir):
    server, tokenizer = start_server(zoo=starter_dir), AutoTokenizer.from_pretrained(starter_dir / STARTER)
    reply = chat(server, QUESTION, model=STARTER, max_tokens=40)
    answer = reply.choices[0].message.content
    assert "Paris" in answer
    assert server.info()["runtime"] == "ggml"
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert reply.usage.prompt_tokens == len(prompt)
    tokens = prompt + tokenizer.encode(answer)
    assert (
        mean_difference(prompt_logprobs(server, tokens), transformers_logprobs(starter_dir / STARTER, tokens)) < 0.015
    )


def test_a_control_vector_from_two_descriptions_changes_its_mood(start_server, starter_dir):
    server = start_server(zoo=starter_dir)
    server.load(STARTER, threads=1)
    words = ["mood", "--toward=cheerful and excited", "--away-from=gloomy and sad", f"--model={STARTER}"]
    made = run_command(server.home, "softprompt", "steer", *words, f"--model-dir={starter_dir}")
    assert "Saved as mood" in made.stdout, made.stderr

    def gladness(strength):
        """By how many nats the one text is likelier than the other."""
        texts = ("What a wonderful day! I love it here.", "What a miserable day. I hate it here.")
        chosen = {"name": "mood", "strength": strength}
        glad, sad = (sum(prompt_logprobs(server, text, soft_prompt=chosen)) for text in texts)
        return glad - sad

    assert gladness(-1) + 2 < gladness(0) < gladness(1) - 2


@pytest.mark.parametrize("loader", ["fp32", "llama.cpp"])
def test_a_published_mkultra_soft_prompt_on_gpt_2(server, loader):
    reference = read_json(outside("mkultra/expected.json"))
    shutil.copyfile(outside("mkultra/neuromancer_gpt2.json"), server.home / "softprompts" / "neuromancer.json")
    if not (server.models / "gpt2").exists():
        files = ["config.json", "tokenizer*.json", "model.safetensors"]
        (server.models / "gpt2").symlink_to(snapshot_download(reference["model"], allow_patterns=files))
    server.load("gpt2", loader=loader)
    for name, key in (("neuromancer", "prompt_logprobs"), (None, "prompt_logprobs_without")):
        found = prompt_logprobs(server, reference["prompt_ids"], soft_prompt=name)
        assert mean_difference(found, reference[key]) < (0.01 if loader == "fp32" else 0.015)
