"""The starter model itself, against transformers."""

from transformers import AutoTokenizer

from scripts.harness import STARTER
from tests.support.client import chat, prompt_logprobs
from tests.support.data import mean_difference
from tests.support.models import transformers_logprobs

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
