"""The vision models whose folders can see, and the size of a picture encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.text_part import is_picture_encoder

# Each model type's processor in transformers. tests/runtimes/test_pictures.py has every one.
PROCESSORS = {
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
    "idefics3": "Idefics3Processor",
    "smolvlm": "Idefics3Processor",  # its own adds only video, and needs torchvision
    "llava": "LlavaProcessor",
    "mistral3": "PixtralProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "Qwen3VLProcessor"),
}
GEMMA_4_TOKENS = 1120  # the most for a picture
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class EncoderShape:
    hidden_size: int
    inner: int
    patches: int  # of the largest picture or tile that it is given at once

    def working(self, value_bytes: int) -> int:
        return self.patches * (3 * self.inner + 8 * self.hidden_size) * value_bytes


def can_see(checkpoint: Checkpoint, folder: Path) -> bool:
    return has_vision_tower(checkpoint) and not why_blind(checkpoint, folder)


def has_vision_tower(checkpoint: Checkpoint) -> bool:
    return "vision_config" in checkpoint.config and any(map(is_picture_encoder, checkpoint.tensors))


def why_blind(checkpoint: Checkpoint, folder: Path) -> str | None:
    """Of one that has a tower."""
    if (kind := str(checkpoint.config.get("model_type"))) not in PROCESSORS:
        return f"Loadstone reads no pictures with a {kind[:80]} folder. A GGUF of it can, with its mmproj file."
    if not any((folder / name).is_file() for name in PROCESSOR_FILES):
        return f"Its folder lacks {PROCESSOR_FILES[0]}. Download the model again: whole files are kept."
    return None


def encoder_shape(values: Mapping[str, Any], kind: str, most_tokens: int) -> EncoderShape:
    """`values` is a vision_config, or an mmproj file's keys under clip.vision. What it leaves out is as in SigLIP."""

    def number(usual: int, *keys: str) -> int:
        return next((values[key] for key in keys if isinstance(values.get(key), int) and values[key] > 0), usual)

    patches = (number(896, "image_size") // number(14, "patch_size")) ** 2
    if kind.startswith(("qwen", "glm")):  # they take a picture whole, and merge four patches into a token
        patches = 4 * most_tokens
    elif kind.startswith("gemma4"):
        patches = 9 * GEMMA_4_TOKENS
    return EncoderShape(
        number(1152, "hidden_size", "embedding_length"),
        number(4304, "intermediate_size", "feed_forward_length"),
        patches,
    )
