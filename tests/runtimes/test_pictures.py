"""Pictures on both runtimes, against transformers."""

import shutil

import numpy as np
import pytest
import torch

from loadstone.errors import LoadstoneError
from loadstone.formats.vision import PROCESSORS
from loadstone.message import Message, Text, ToolCall, ToolResult
from tests.support.data import mean_difference
from tests.support.seeing import SEEING, blotches, seeing_model, start_reply, transformers_inputs, transformers_reply

# Sizes that no processor changes, since mtmd's rules for that are not quite transformers'.
SIZES = {"gemma3": (128, 128), "qwen2_5_vl": (168, 112), "gemma4": (960, 624)}
ONLY_ON_TORCH = {"llava", "qwen3_vl_moe"}


def test_every_family_that_sees_is_tested():
    assert SEEING.keys() == PROCESSORS.keys()


def assert_matches(reply, reference, folder, kind, messages, tolerance=0.002):
    found, tokens, end = reply()
    inputs = transformers_inputs(folder, kind, messages)
    assert end.prompt_tokens == inputs["input_ids"].shape[1]
    assert mean_difference(found, transformers_reply(reference, inputs, tokens)) < tolerance
    return end


@pytest.mark.parametrize("kind", sorted(SEEING.keys() - {"qwen3_5"}))
def test_a_message_with_two_pictures(shared, kind):
    reference = seeing_model(folder := shared.settings.model_dirs[0] / kind, kind)
    first, second = (blotches(*SIZES.get(kind, (192, 128)), seed) for seed in (0, 1))
    messages = [Message("user", parts=[first, Text("Is it the same as"), second, Text("or not?")])]
    for loader in ("auto",) if kind in ONLY_ON_TORCH else ("fp32", "auto"):
        model = shared.models.load(kind, loader, {"threads": 1})
        assert model.load_plan.runtime == ("ggml" if loader == "auto" and kind not in ONLY_ON_TORCH else "torch")
        if kind == "gemma3" and model.load_plan.runtime == "ggml":  # mtmd leaves the line breaks around a picture out
            spaced = [Text("\n\n"), first, Text("\n\nIs it the same as\n\n"), second, Text("\n\nor not?")]
            reply = start_reply(shared, model, [Message("user", parts=spaced)])
        else:
            reply = start_reply(shared, model, messages)
        assert_matches(reply, reference, folder, kind, messages)


@pytest.mark.parametrize("loader", ["fp32", "llama.cpp", "flexgen"])
def test_m_rope_with_the_cache_batching_and_a_soft_prompt(shared, loader):
    """Qwen3.5 has a recurrent state too, and the large picture takes more than one step."""
    reference = seeing_model(folder := shared.settings.model_dirs[0] / "m")
    model = shared.models.load("m", loader, {"threads": 1})
    large, small = blotches(512, 384), blotches(96, 160, 1)

    def check(*chats):
        replies = [start_reply(shared, model, chat) for chat in chats]
        return [
            assert_matches(*one, reference, folder, "qwen3_5", chat) for *one, chat in zip(replies, chats, strict=True)
        ]

    opening = [Message("user", parts=[large, Text("What is this? " * 8)]), Message("assistant", "Blotches.")]
    check(opening[:1])
    (more,) = check([*opening, Message("user", parts=[Text("And"), small, Text("this?")])])
    assert more.cached_tokens > 16 * 12
    edited, other, _ = check(
        [*opening, Message("user", "What colour?")],
        [Message("user", parts=[blotches(512, 384, 2), Text("What is this? " * 8)])],
        [Message("user", parts=[small, small])],
    )
    assert other.cached_tokens < 16 * 12 < edited.cached_tokens
    assert model.picture_tokens(large) == 16 * 12 + 2

    inputs = transformers_inputs(folder, "qwen3_5", opening[:1])
    before = torch.tensor([[40, 41, 42, 43, 44]])
    rows = reference.get_input_embeddings()(before)[0].detach().numpy().astype(np.float32)
    found, tokens, _ = start_reply(shared, model, opening[:1], soft_prompt=rows)()
    inputs["input_ids"] = torch.cat([before, inputs["input_ids"]], dim=1)
    inputs["mm_token_type_ids"] = torch.cat([0 * before, inputs["mm_token_type_ids"]], dim=1)
    assert mean_difference(found, transformers_reply(reference, inputs, tokens)) < 0.002


def test_a_gguf_with_its_mmproj_and_with_a_damaged_one(shared):
    """Qwen3-VL's cache can be cut back to any token, so this also covers the positions of a cut."""
    models = shared.settings.model_dirs[0]
    reference = seeing_model(folder := models / "source", "qwen3_vl")
    config = shared.models.load("source", "llama.cpp", {"threads": 1}).load_plan.runtime_config
    (models / "pair").mkdir()
    shutil.copy(config.path, models / "pair" / "Tiny-F16.gguf")
    shutil.copy(config.vision.projector, projector := models / "pair" / "mmproj-F16.gguf")
    options = {"threads": 1, "tokenizer": "source", "picture_tokens": 64}
    model = shared.models.load("pair/Tiny-F16.gguf", "auto", options)
    assert [entry.name for entry in shared.catalog.scan() if "pair" in entry.name] == ["pair/Tiny-F16.gguf"]
    picture = blotches(192, 128)
    for ending in ("first", "second", "third one"):
        messages = [Message("user", parts=[picture, Text(f"This is the {ending}")])]
        end = assert_matches(start_reply(shared, model, messages), reference, folder, "qwen3_vl", messages)
    assert end.cached_tokens > 24 + 5
    assert 48 < model.picture_tokens(blotches(2000, 1500)) - 2 <= 64

    call = Message("assistant", parts=[ToolCall("1", "look", {})])
    result = Message("user", parts=[ToolResult("1", "Here it is."), picture])
    lengths = [
        start_reply(shared, model, [*messages, call, one])()[2].prompt_tokens
        for one in (result, Message("user", parts=result.parts[:1]))
    ]
    assert lengths[0] - lengths[1] == 24 + 2 + 1  # with its marks, on a line of its own

    with pytest.raises(LoadstoneError, match=r"cannot take pictures\. Its option vision is off."):
        start_reply(shared, shared.models.load("pair/Tiny-F16.gguf", "auto", {"vision": "off"}), messages)
    projector.write_bytes(projector.read_bytes().replace(b"v.blk.0.attn_out.weight", b"v.blk.0.attn_xxx.weight"))
    model = shared.models.load("pair/Tiny-F16.gguf", "auto", {"vision": "on"})
    assert start_reply(shared, model, [Message("user", "Hello")])()[2].reply_tokens == 12
    with pytest.raises(LoadstoneError, match=r"cannot take pictures\. llama.cpp cannot use mmproj-F16.gguf"):
        start_reply(shared, model, messages)
