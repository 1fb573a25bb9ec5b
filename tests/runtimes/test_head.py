"""A tiny Qwen3.5's multi-token head, converted from a folder, against the same layer run by transformers."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from loadstone.engine.runtime import Span
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.speculative.proposer import Proposer
from loadstone.runtimes.opening import open_runtime
from tests.runtimes.test_checkpoints import assert_traffic_is_right
from tests.support.data import TOKENS, copy_model, mean_difference
from tests.support.planning import plan
from tests.support.traffic import assert_drafts_change_nothing, replies_to


class Reference:
    """As Qwen describes it: both inputs are normed and joined, and go through one layer of full attention."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
        config = copy.deepcopy(self.model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        torch.manual_seed(1)
        self.head = type(self.model.model)(config).eval()
        self.head.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.head.pre_fc_norm_embedding, self.head.pre_fc_norm_hidden = (copy.deepcopy(self.head.norm) for _ in "ab")
        for parameter in self.head.parameters():
            parameter.data = (parameter + 0.06 * torch.randn_like(parameter)).half().float().detach()

    @property
    def tensors(self):
        return {f"mtp.{name}": one.half() for name, one in self.head.state_dict().items() if "embed_tokens" not in name}

    @torch.no_grad()
    def draft(self, tokens, count):
        """Up to the first near tie."""
        head, states = self.head, self.model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        states, draft = torch.cat([torch.zeros_like(states[:, :1]), states], dim=1), []
        while len(draft) < count:
            embeds = self.model.get_input_embeddings()(torch.tensor([tokens + draft]))
            joined = torch.cat([head.pre_fc_norm_embedding(embeds), head.pre_fc_norm_hidden(states)], dim=-1)
            state = head(inputs_embeds=head.fc(joined), use_cache=False).last_hidden_state[:, -1:]
            best = self.model.lm_head(state)[0, 0].topk(2)
            if best.values[0] - best.values[1] < 0.02:
                break
            states, draft = torch.cat([states, state], dim=1), [*draft, int(best.indices[0])]
        return draft


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_head_drafts_what_transformers_layer_does_and_changes_no_reply(shared, families, family):
    folder = copy_model(shared.settings.model_dirs[0] / "qwen", families[family])
    reference = Reference(folder)
    save_file(load_file(folder / "model.safetensors") | reference.tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    loaded = shared.models.load("qwen", "llama.cpp", {"device": "cpu", "context_length": 256, "threads": 1})
    assert "Its multi-token head drafts for it." in loaded.notes
    runtime, compared = open_runtime(loaded.load_plan.runtime_config, lambda *_: None)[0], []

    def compare(texts):
        drafts = runtime.draft({sequence: (text[-1], 3) for sequence, text in texts.items()})
        for sequence, text in texts.items():
            compared.extend(wanted := reference.draft(text, 3))
            assert (len(drafts[sequence]), drafts[sequence][: len(wanted)]) == (3, wanted)

    runtime.run([Span(0, 0, TOKENS[:100], 0)])
    compare({0: TOKENS[:101]})
    runtime.run([Span(0, 100, [*TOKENS[100:102], 5, 6], 4)])  # a draft of which one token is right
    assert runtime.truncate(0, 102) == 102
    runtime.copy(0, 1)
    compare({0: TOKENS[:103], 1: [*TOKENS[:102], 9]})
    runtime.run([Span(0, 102, TOKENS[102:105], 1), Span(1, 102, [9], 1), Span(2, 0, TOKENS[40:60], 1)])
    compare({0: TOKENS[:106], 1: [*TOKENS[:102], 9, 10], 2: TOKENS[40:61]})
    assert len(compared) > 10
    for sequence in range(3):
        runtime.truncate(sequence, 0)

    assert_drafts_change_nothing(runtime, together=3, longest=3)
    assert_drafts_change_nothing(runtime, longest=7)
    assert_traffic_is_right(runtime, rounds=20, proposer=Proposer(runtime))
    replies = []
    for scheduler in (Scheduler(runtime), Scheduler(runtime, Proposer(runtime))):
        for sequence in range(runtime.facts.sequences):
            runtime.truncate(sequence, 0)
        replies += replies_to(scheduler, [TOKENS[:30]], 60)
    (wanted, wanted_scores, _), (tokens, scores, end) = replies
    assert (tokens, mean_difference(scores, wanted_scores) < 0.002) == (wanted, True)
    assert 0 < end.guessed_tokens < 60  # a random head is nearly always wrong, so it rests
    assert not plan(shared, "qwen", "llama.cpp", options={"speculation": "off"}).runtime_config.head
