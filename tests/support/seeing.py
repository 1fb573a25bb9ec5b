"""Tiny vision models with their processors, and what transformers computes for a chat with pictures."""

import io
import json
import queue

import numpy as np
import PIL.Image
import torch

from loadstone.engine.events import Delta, End, Failure
from loadstone.generation.request import GenerationRequest
from loadstone.message import Image, Text
from loadstone.runtimes.torch.pictures import processor_class
from scripts.harness import SMOLVLM, link_model
from tests.support.data import edit_json, read_json
from tests.support.families import WRAPPERS, random_vision_model

_SIGLIP = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 64, "patch_size": 8}
_QWEN = {"hidden_size": 64, "intermediate_size": 128, "depth": 2, "num_heads": 2, "out_hidden_size": 128}
_QWEN3 = _QWEN | {"num_position_embeddings": 64, "deepstack_visual_indexes": []}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "a": "<|vision_start|>", "b": "<|vision_end|>", "c": "<|video_pad|>"}
_QWEN_PARTS = {
    "mark": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": _QWEN_TOKENS,
    "images": ("Qwen2VL", {"patch_size": 16, "size": {"shortest_edge": 8192, "longest_edge": 2**22}}),
    "processor": ("Qwen3VL", {}),
}
_IDEFICS = {
    "mark": "<image>",
    "tokens": {"image_token": "<image>", "a": "<fake_token_around_image>", "b": "<global-img>"}
    | {f"{row}{col}": f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)}
    | {"c": "<end_of_utterance>"},
    "sight": _SIGLIP,
    "config": {"scale_factor": 2},
    "images": ("Idefics3", {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}),
    "processor": ("Idefics3", {"image_seq_len": 16}),
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
SEEING = {
    "gemma3": {
        "mark": "<start_of_image>",
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "text": {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 32,
            "query_pre_attn_scalar": 32,
        },
        "sight": _SIGLIP | {"image_size": 128, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 16},
        "images": ("Gemma3", {"size": {"height": 128, "width": 128}}),
        "processor": ("Gemma3", {"image_seq_length": 16}),
    },
    "gemma4": {
        "mark": "<|image|>",
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "a": "<|video|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        "text": {"use_bidirectional_attention": "vision", "sliding_window": 512},
        "sight": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        | {"num_key_value_heads": 1, "head_dim": 64, "position_embedding_size": 128},
        "images": ("Gemma4", {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}),
        "processor": ("Gemma4", {}),
    },
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": {
        "mark": "<image>",
        "tokens": {"image_token": "<image>"},
        "sight": _SIGLIP | {"model_type": "clip_vision_model", "patch_size": 16},
        "images": ("CLIP", {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}),
        "processor": (
            "Llava",
            {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
    },
    "mistral3": {
        "mark": "[IMG]",
        "tokens": {"image_token": "[IMG]", "a": "[IMG_BREAK]", "b": "[IMG_END]"},
        "sight": _SIGLIP | {"model_type": "pixtral", "image_size": 512, "patch_size": 16, "hidden_act": "silu"},
        "images": ("Pixtral", {"size": {"longest_edge": 512}, "patch_size": {"height": 16, "width": 16}}),
        "processor": ("Pixtral", {"patch_size": 16, "spatial_merge_size": 2}),
    },
    "qwen2_5_vl": _QWEN_PARTS
    | {
        "text": {"rope_parameters": _MROPE},
        "sight": _QWEN | {"depth": 3, "fullatt_block_indexes": [1], "patch_size": 14, "window_size": 112},
        "images": ("Qwen2VL", {"size": {"shortest_edge": 8192, "longest_edge": 2**22}}),
        "processor": ("Qwen2_5_VL", {}),
    },
    "qwen3_vl": _QWEN_PARTS | {"text": _QWEN3_VL, "sight": _QWEN3 | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": _QWEN_PARTS | {"text": _QWEN3_VL | _EXPERTS, "sight": _QWEN3 | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": _QWEN_PARTS | {"sight": _QWEN3},
    "qwen3_5_moe": _QWEN_PARTS | {"text": _EXPERTS, "sight": _QWEN3},
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def seeing_model(folder, kind="qwen3_5"):
    """Saves it, and returns it. Its replies are noise, which depends on the picture."""
    parts = SEEING[kind]
    numbers = {spelling: 513 + at for at, spelling in enumerate(parts["tokens"].values())}
    text = WRAPPERS.get(kind, ({},))[0] | {"vocab_size": 544, "max_position_embeddings": 4096} | parts.get("text", {})
    config = {"image_token_id": numbers[parts["tokens"]["image_token"]]}
    model = random_vision_model(folder, kind, text, parts["sight"], config | parts.get("config", {}))

    tokenizer = read_json(folder / "tokenizer.json")
    tokenizer["model"]["vocab"]["ĊĊ"] = 512  # two line breaks, which mtmd looks up
    tokenizer["model"]["merges"].append(["Ċ", "Ċ"])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer["added_tokens"] += [{"id": number, "content": spelling, **flags} for spelling, number in numbers.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    named = {name: spelling for name, spelling in parts["tokens"].items() if name.endswith("_token")}
    edit_json(folder / "tokenizer_config.json", chat_template=_TEMPLATE.replace("MARK", parts["mark"]), **named)
    (images, settings), (_, own) = parts["images"], parts["processor"]
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{images}ImageProcessor"} | _HALVES | settings)
    )
    (folder / "processor_config.json").write_text(json.dumps(own))
    return model


def quick_smolvlm(folder):
    """The real weights. It takes a picture as one tile, where it was published to cut it into up to 17."""
    link_model(SMOLVLM, folder)
    settings = read_json(folder / "preprocessor_config.json")
    (folder / "preprocessor_config.json").unlink()  # it is a link into the cache
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
    return folder


def blotches(width, height, seed=0):
    """A picture that is smooth, so that it matters little how it is resampled."""
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return as_image(PIL.Image.fromarray(pixels).resize((width, height), PIL.Image.BICUBIC))


def word_picture(word):
    from PIL import ImageDraw, ImageFont

    picture = PIL.Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).text((256, 64), word, "black", ImageFont.load_default(72), anchor="mm")
    return as_image(picture)


def as_image(picture, kind="PNG", **options):
    picture.save(written := io.BytesIO(), kind, **options)
    return Image(written.getvalue())


def transformers_inputs(folder, kind, messages):
    import transformers

    (images, _), (processor, settings) = SEEING[kind]["images"], SEEING[kind]["processor"]
    own = processor_class(f"{processor}Processor")
    without_video = type("Processor", (own,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(own.get_attributes()) | {
        "image_processor": getattr(transformers, f"{images}ImageProcessorPil").from_pretrained(folder),
        "tokenizer": transformers.TokenizersBackend.from_pretrained(folder),
    }
    chat = [
        {
            "role": one.role,
            "content": [
                {"type": "text", "text": p.text} if isinstance(p, Text) else {"type": "image"} for p in one.parts
            ],
        }
        for one in messages
    ]
    text = parts["tokenizer"].apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    pictures = [PIL.Image.open(io.BytesIO(image.data)) for one in messages for image in one.images]
    return without_video(**parts, **settings)(images=[pictures], text=[text], return_tensors="pt")


def transformers_reply(model, inputs, tokens):
    """The log-probabilities of each token of a reply, from one pass over all of it."""
    whole, reply = dict(inputs), torch.tensor([tokens])
    whole["input_ids"] = torch.cat([inputs["input_ids"], reply], dim=1)
    whole["attention_mask"] = torch.ones_like(whole["input_ids"])
    for name in {"token_type_ids", "mm_token_type_ids"} & whole.keys():
        whole[name] = torch.cat([whole[name], torch.zeros_like(reply)], dim=1)
    with torch.no_grad():
        logprobs = model(**whole).logits[0, -len(tokens) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(tokens)), tokens].tolist()


def start_reply(shared, model, messages, **options):
    """Returns the function that waits for it, and gives its log-probabilities, their tokens, and its End."""
    # Whole letters alone, so that each token is known by its bytes and none stands for a picture.
    pieces = dict(enumerate(model.pieces(tuple(range(544)))))
    numbers = {piece: number for number, piece in pieces.items() if number < 512 and piece.strip().isalpha()}
    sampling = {"seed": 1, "logit_bias": tuple((number, -100) for number in pieces.keys() - numbers.values())}
    asked = GenerationRequest(messages=messages, sampling=sampling, logprobs=0, **{"max_tokens": 12} | options)
    events = queue.SimpleQueue()
    model.generate(shared.prompter.prompt(model, asked).request, events.put)

    def finish():
        scores = []
        while not isinstance(event := events.get(), End):
            if isinstance(event, Failure):
                raise event.error
            scores += event.scores if isinstance(event, Delta) else ()
        return [score.logprob for score in scores], [numbers[score.piece] for score in scores], event

    return finish
