"""Inspecting, comparing and moving."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from loadstone.errors import LoadstoneError
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task
from loadstone.training.examples import Dataset, Example
from loadstone.training.workbench import Comparison
from tests.support import models
from tests.support.data import DATA, TINY_LLAMA, copy_model, edit_json, read_json
from tests.support.soft_prompts import embeddings, write_kobold
from tests.support.training import plan_training_load, trained

TABLE, VOCABULARY = embeddings(TINY_LLAMA), read_json(TINY_LLAMA / "tokenizer.json")["model"]["vocab"]


@pytest.mark.parametrize("model", ["llama-fp16", "llama-awq-gemm", "q8.gguf"])
def test_a_scaled_embedding_is_nearest_to_its_token(shared, model):
    models.write_gguf(shared.settings.model_dirs[0] / "q8.gguf", kind=gguf.GGMLQuantizationType.Q8_0)
    rows = TABLE[[VOCABULARY["Ġclass"], VOCABULARY["Ċ"]]] * [[3], [1]]
    write_kobold(shared.settings.softprompt_dir / "rows.zip", rows)
    found = shared.workbench.inspect("rows", model, Task("Inspecting"))
    assert [vector.nearest[0][0] for vector in found.vectors] == ["·class", "\\n"]
    cosines = torch.cosine_similarity(torch.tensor(rows[:1]), torch.tensor(TABLE)).topk(5).values
    assert [cosine for _, cosine in found.vectors[0].nearest] == pytest.approx(cosines.tolist(), abs=0.01)
    assert [vector.norm for vector in found.vectors] == pytest.approx(np.linalg.norm(rows, axis=1))
    assert found.token_norm == pytest.approx(np.median(np.linalg.norm(TABLE, axis=1)), rel=0.01)


def test_rwkv_is_inspected_too_and_a_wrong_width_is_refused(shared, zoo):
    rows = torch.load(zoo / "rwkv/v4.pth")["emb.weight"][ord("a") + 1][None].float().numpy()  # 0 ends a text
    write_kobold(shared.settings.softprompt_dir / "rows.zip", rows)
    (vector,) = shared.workbench.inspect("rows", "rwkv/v4.pth", Task("Inspecting")).vectors
    assert (vector.nearest[0][0], vector.norm) == ("a", pytest.approx(np.linalg.norm(rows)))
    with pytest.raises(LoadstoneError, match=r"64 wide.*128 wide"):
        shared.workbench.inspect("rows", "llama-fp16", Task("Inspecting"))


def test_a_comparison_has_pefts_loss_and_one_seed_for_both_replies(shared):
    reference, plain = read_json(DATA / "softprompts" / "expected.json"), read_json(TINY_LLAMA / "expected.json")
    data, worker = Dataset("a", "text", (Example("", text=reference["prompt"]),)), shared.models.load("llama-fp16").pid

    def compare(strength):
        shared.workbench.compare(
            Part("peft", strength), "llama-fp16", data, result := Comparison("The class", 3), Task("")
        )
        return result

    found, weightless = compare(1), compare(0)
    wanted = -sum(plain["prompt_logprobs"]), -sum(reference["prompt_logprobs"])
    assert (found.losses.without, found.losses.with_prompt) == pytest.approx(wanted, rel=0.002)
    assert found.replies[1] != found.replies[0] == weightless.replies[0] == weightless.replies[1]
    assert shared.models.current.pid == worker


def widened(folder, order):
    """The tiny Llama at twice the width, with its dimensions in another order. It computes the same."""
    copy_model(folder, hidden_size=256, head_dim=32)
    weights = load_file(folder / "model.safetensors")
    for name, values in weights.items():
        axis, values = 0 if "o_proj" in name or "down_proj" in name else -1, values.astype(np.float32)
        shared_by_two = "norm" not in name and "embed" not in name and axis == -1
        weights[name] = np.concatenate([values, values], axis).take(order, axis) / (2 if shared_by_two else 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", dtype="float32")


def test_all_of_the_effect_survives_a_move_to_the_same_model_at_another_width(shared):
    order = np.random.default_rng(0).permutation(256)
    widened(shared.settings.model_dirs[0] / "wide", order)
    rows = trained(plan_training_load(shared, "llama-fp16"), steps=40, vectors=32)[1][-1].state.values
    write_kobold(shared.settings.softprompt_dir / "rows.zip", rows)
    move = shared.workbench.move("rows", "llama-fp16", "wide", "", Task("Moving"))
    moved = shared.soft_prompts.get("rows-wide")
    np.testing.assert_allclose(moved.prompt_embeds, np.hstack([rows, rows])[:, order], atol=0.05 * TABLE.std())
    assert (move.survived, move.shared_tokens, moved.base_models) == (pytest.approx(1, abs=0.05), 512, ("wide",))

    models.random_model(shared.settings.model_dirs[0] / "stranger", "llama", hidden_size=64)
    assert shared.workbench.move("rows", "llama-fp16", "stranger", "", Task("Moving")).survived < 0.5
