"""What `loadstone eval` measures, keeps and recommends."""

import csv
import io
import math
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.errors import LoadstoneError
from loadstone.lab.charts import as_file
from loadstone.lab.comparisons import comparisons
from loadstone.lab.evaluation import Subject
from loadstone.lab.measurements import Measurement, Measurements, as_csv
from loadstone.lab.plots import quality_charts
from loadstone.lab.windows import Windowing
from loadstone.units import GIB
from tests.support.data import DATA, TINY_LLAMA, copy_model, edit_json, read_json
from tests.support.lab import ENGLISH, TEXT, evaluate, full_disk
from tests.support.soft_prompts import write_kobold
from tests.support.warm_start import run_command


@torch.no_grad()
def test_perplexity_kl_and_agreement_are_those_of_transformers(shared):
    model = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype=torch.float32)
    windows = torch.tensor(AutoTokenizer.from_pretrained(TINY_LLAMA).encode(ENGLISH)[:200]).view(2, 100)
    rows = model.get_input_embeddings()(torch.arange(40, 110))
    write_kobold(shared.settings.softprompt_dir / "long.zip", rows.numpy())

    def scored(before):
        inputs = torch.cat([before.expand(2, -1, -1), model.get_input_embeddings()(windows)], 1)
        logprobs = model(inputs_embeds=inputs).logits[:, -30:-1].log_softmax(-1)
        return logprobs, -logprobs.gather(2, windows[:, -29:, None]).flatten()

    (plain, losses), (prompted, prompted_losses) = scored(rows[:0]), scored(rows)
    subjects = Subject("llama-fp16", "llama.cpp", "long"), Subject("llama.gguf")
    reference, with_prompt, as_gguf = evaluate(shared, *subjects, reference=Subject("llama-fp16", "fp32"))
    perplexity = losses.mean().exp().item()
    assert (reference.perplexity, reference.mean_kl) == (pytest.approx(perplexity, 1e-4), None)
    assert reference.perplexity_error == pytest.approx(perplexity * losses.std().item() / math.sqrt(58), 1e-3)
    assert with_prompt.perplexity == pytest.approx(prompted_losses.mean().exp().item(), 5e-3)
    assert with_prompt.mean_kl == pytest.approx((plain.exp() * (plain - prompted)).sum(-1).mean().item(), 0.02)
    same = (plain.argmax(-1) == prompted.argmax(-1)).float().mean().item()
    assert (with_prompt.top_agreement, same < 1) == (pytest.approx(same, abs=0.02), True)
    assert (as_gguf.perplexity, as_gguf.mean_kl < 1e-4) == (pytest.approx(perplexity, 5e-3), True)
    assert shared.lab.evaluation.measurements.all() == [reference, with_prompt, as_gguf]
    assert list(shared.settings.offload_home("").iterdir()) == []


def test_what_cannot_be_measured_is_refused_before_anything_is(shared, monkeypatch):
    copy_model(other := shared.settings.model_dirs[0] / "other")
    definition = read_json(other / "tokenizer.json")["model"]
    numbers = definition["vocab"]
    numbers["s"], numbers["e"] = numbers["e"], numbers["s"]
    edit_json(other / "tokenizer.json", model=definition)
    write_kobold(shared.settings.softprompt_dir / "narrow.zip", [[1.0]])
    good = Subject("llama.gguf")
    for subject, text, words in [
        (Subject("other"), TEXT, "different vocabularies"),
        (good, replace(TEXT, content="Too short."), "Give more text"),
        (good, replace(TEXT, windowing=Windowing(10**6)), "smaller window"),
        (Subject("llama.gguf", "fp16"), TEXT, "does not open GGUF"),
        (Subject("llama.gguf", None, "narrow"), TEXT, "1 wide"),
    ]:
        with pytest.raises(LoadstoneError, match=words):
            evaluate(shared, good, subject, reference=good, text=text)
    full_disk(monkeypatch)
    with pytest.raises(LoadstoneError, match="Score fewer windows"):
        evaluate(shared, good, reference=good)
    assert shared.lab.evaluation.measurements.all() == []


def test_version_1_of_a_measurement_opens_and_its_names_stay_text_in_a_spreadsheet(tmp_path):
    shutil.copy(DATA / "stored" / "measurement-v1.json", tmp_path / "1.json")
    (tmp_path / "2.json").write_text('{"version": 1}')
    (row,) = csv.DictReader(io.StringIO(as_csv(Measurements(tmp_path).all())))
    assert (row["model"], row["mean_kl"], row["perplexity"], len(row)) == ('\'=1+1, "a"', "0.25", "21.5", 25)


def measured(model, kl, speed, memory, **more):
    stored = read_json(DATA / "stored" / "measurement-v1.json")
    del stored["version"]
    own = {"model": model, "loader": "auto", "soft_prompt": "", "gpu_bytes": 0, "mean_kl": kl}
    own |= {"reference": None if kl is None else "big on auto", "reply_tokens_per_second": speed}
    return Measurement(**stored | own | {"chat_bytes": memory * GIB} | more)


COPIES = [
    measured("big", None, 10, 16), measured("big-Q8_0", 0.002, 17, 9), measured("big-Q5_K_M", 0.02, 22, 6),
    measured("big-Q4_K_M", 0.05, 26, 5), measured("big-GPTQ", 0.055, 30, 5), measured("big-Q2_K", 0.9, 40, 3),
]  # fmt: skip


@pytest.mark.parametrize(
    ("budget", "wanted"), [(64, "big-Q8_0"), (8, "big-Q5_K_M"), (5, "big-GPTQ"), (4, "big-Q2_K"), (2, None)]
)
def test_the_most_accurate_that_fits_is_recommended_unless_one_as_good_is_faster(budget, wanted):
    (table,) = comparisons(COPIES)
    advice = table.advice(budget * GIB)
    assert (advice.choice and advice.choice.model, (wanted or "big-Q2_K takes the least") in advice.text) == (
        wanted,
        True,
    )


def test_only_what_can_be_compared_shares_a_table():
    again, alone = replace(COPIES[1], mean_kl=0.003), measured("small", None, 50, 1)
    others = replace(COPIES[1], window=64), replace(COPIES[1], reference="other on fp32"), alone
    *apart, together = comparisons([*COPIES, *others, again])
    assert [table.rows for table in apart] == [[one] for one in others]
    assert together.rows == [COPIES[0], again, *COPIES[2:]]
    assert [together.label(one) for one in together.rows[:2]] == ["original", "Q8_0"]
    assert "1 earlier measurement" in together.earlier


def test_a_plot_puts_each_model_in_its_place_and_keeps_its_name_as_text():
    (table,) = comparisons([*COPIES, measured("big-<b>&\x01", 0.1, 20, 1)])
    _, speeds = ElementTree.fromstring(as_file(quality_charts(table, None))).findall("{*}svg")
    dots = {dot[0].text: (float(dot.get("cx")), float(dot.get("cy"))) for dot in speeds.findall("{*}circle")}
    ticks = {text.text: (float(text.get("x")), float(text.get("y"))) for text in speeds.findall("{*}text")}
    assert dots["<b>&?"] == pytest.approx((ticks["20"][0], ticks["0.1"][1]), abs=4.1)
    assert sorted(dots, key=lambda name: -dots[name][1])[:3] == ["original", "Q8_0", "Q5_K_M"]


def test_a_bare_budget_that_would_be_more_gib_than_the_machine_has_is_refused(tmp_path):
    refused, accepted = (run_command(tmp_path, "eval", "--list", f"--budget={size}") for size in ("30000", "30000GiB"))
    assert (refused.returncode, accepted.returncode) == (1, 0)
    assert "would be 30000 GiB" in refused.stderr
