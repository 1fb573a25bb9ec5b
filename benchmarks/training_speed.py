"""Training steps against PEFT's prompt tuning: the same model, vectors and batches, by turns. PEFT's use Adam.

Its argument is a model folder to use in the place of the starter model.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.report import print_machine, spread, verdict
from loadstone.engine.tokenizers.huggingface import HuggingFaceTokenizer, TokenizerFiles
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.settings import Limits
from loadstone.training.data_files import bundled_example, read_dataset
from loadstone.training.samples import Sample, SampleEncoder
from loadstone.training.trainer.fit import Fit
from loadstone.training.trainer.learners import Embeddings
from loadstone.training.trainer.loop import batch_indexes, usual_pass_tokens
from loadstone.training.trainer.network import Network
from scripts.harness import ROOT, STARTER, link_starter

VECTORS, BATCH, STEPS = 16, 4, 10
Step = Callable[[Sequence[Sample]], float]


def with_peft(model: Any, start: torch.Tensor, rate: float) -> Step:
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=VECTORS))
    rows = tuned.prompt_encoder["default"].embedding.weight
    rows.data = start.float().clone()
    optimizer = torch.optim.Adam([rows], rate)

    def step(batch: Sequence[Sample]) -> float:
        shape = len(batch), max(len(sample.tokens) for sample in batch)
        ids, mask, labels = torch.zeros(shape).long(), torch.zeros(shape).long(), torch.full(shape, -100)
        for at, sample in enumerate(batch):
            ids[at, : len(sample.tokens)], mask[at, : len(sample.tokens)] = torch.tensor(sample.tokens), 1
            labels[at, sample.scored] = ids[at, sample.scored]
        ids, mask, labels = (values.to(model.device) for values in (ids, mask, labels))
        loss = tuned(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def compare(title: str, folder: Path, samples: Sequence[Sample]) -> int:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype = "float32" if device.type == "cpu" else "auto"
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device) for _ in range(2))
    network = Network(ours, usual_pass_tokens(on_cpu=device.type == "cpu"))
    start = network.embed(range(1000, 1000 + VECTORS))
    fit = Fit(network, Embeddings(network), start, None, None)
    variants: dict[str, Step] = {
        "Loadstone": lambda batch: fit.step(batch, 1),
        "PEFT": with_peft(theirs, start, fit.rate),
    }
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for number in range(STEPS + 1):
        batch = [samples[index] for index in batch_indexes(len(samples), BATCH, number, 0)]
        for name, step in variants.items():
            started, loss = time.perf_counter(), step(batch)
            if number:
                seconds[name].append(time.perf_counter() - started)
            else:  # it warms up, and shows that both compute the same thing
                print(f"{title}: {name}'s first loss is {loss:.4f}")
    for name, values in seconds.items():
        print(f"{title}: {name:10} {spread(values, 3)} s a step")
    ratio = statistics.median(seconds["PEFT"]) / statistics.median(seconds["Loadstone"])
    return verdict(f"{title}: {ratio:.2f} times PEFT's speed, against a target of 1", ratio >= 1)


def main(folder: Path) -> int:
    print_machine()
    vocabulary = HuggingFaceTokenizer(TokenizerFiles(folder, folder / "tokenizer.json"))
    data = {
        "Examples": bundled_example(),
        "Text": read_dataset("a.txt", (ROOT / "docs" / "development.md").read_bytes()),
    }
    with closing(TemplateSandbox(Limits())) as sandbox:
        encoder = SampleEncoder(sandbox, vocabulary.facts, vocabulary.encode)
        return max(compare(title, folder, encoder.samples(one.examples, 1024)[0]) for title, one in data.items())


if __name__ == "__main__":
    if sys.argv[1:]:
        raise SystemExit(main(Path(sys.argv[1])))
    with tempfile.TemporaryDirectory() as scratch:
        link_starter(Path(scratch))
        raise SystemExit(main(Path(scratch) / STARTER))
