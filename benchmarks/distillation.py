"""Distils a long system prompt into 16 vectors. Plain transformers then measures the KL that they remove.

The replies are sampled under the full prompt, from the model's own distribution, for questions that no training has
seen. The KL is over the whole vocabulary, at each of their tokens.
"""

import io
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import print_machine, verdict
from benchmarks.soft_prompt_runs import DATA, UNSEEN, timed_training
from scripts.harness import STARTER, link_starter

SYSTEM_PROMPT = DATA / "lighthouse.txt"
MOST_SECONDS, TARGET, REPLY_TOKENS, LONGER = 300, 0.85, 32, 96


@torch.no_grad()
def divergences(model: Any, tokenizer: Any, rows: torch.Tensor, question: str) -> torch.Tensor:
    """[2, tokens]: the KL from the full prompt to no prompt, and to the soft prompt."""
    user, system = {"role": "user", "content": question}, SYSTEM_PROMPT.read_text("utf-8").strip()
    full, plain = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"].to(
            model.device
        )
        for turns in ([{"role": "system", "content": system}, user], [user])
    )
    written = model.generate(
        full, attention_mask=torch.ones_like(full), do_sample=True, temperature=1.0, top_k=0, top_p=1.0,
        max_new_tokens=LONGER, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    teacher = torch.cat(written.logits).log_softmax(-1)
    inputs = model.get_input_embeddings()(torch.cat([plain[0], written.sequences[0, full.shape[1] : -1]]))
    students = (model(inputs_embeds=x[None]).logits[0, -len(teacher) :] for x in (inputs, torch.cat([rows, inputs])))
    return torch.stack([(teacher.exp() * (teacher - logits.log_softmax(-1))).sum(-1) for logits in students])


def main(home: Path) -> int:
    print_machine()
    link_starter(home / "models")
    seconds = timed_training(home, "keeper", f"--system-prompt-file={SYSTEM_PROMPT}")
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = AutoModelForCausalLM.from_pretrained(home / "models" / STARTER, dtype="float32").to(device)
    tokenizer = AutoTokenizer.from_pretrained(home / "models" / STARTER)
    with zipfile.ZipFile(home / "softprompts" / "keeper.zip") as archive:
        rows = torch.tensor(np.load(io.BytesIO(archive.read("tensor.npy"))), device=device)
    print(f"{len(tokenizer.encode(SYSTEM_PROMPT.read_text('utf-8').strip()))} tokens became {len(rows)} vectors.")
    torch.manual_seed(0)
    measured, removed = [divergences(model, tokenizer, rows, question) for question in UNSEEN], {}
    for length in (REPLY_TOKENS, LONGER):
        without, with_prompt = torch.cat([reply[:, :length] for reply in measured], 1).mean(1).tolist()
        removed[length] = 1 - with_prompt / without
        print(f"First {length} tokens: KL {without:.3f} without, {with_prompt:.3f} with: {removed[length]:.1%} removed")
    missed = verdict(f"Distilled in {seconds:.0f} s, against a target of {MOST_SECONDS}", seconds < MOST_SECONDS)
    share = removed[REPLY_TOKENS]
    return missed | verdict(f"{share:.1%} of the KL removed, against a target of {TARGET:.0%}", share >= TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
