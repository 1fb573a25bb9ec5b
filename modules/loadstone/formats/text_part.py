"""Tells a language model's tensors from those of the encoders that a vision or audio model wraps around it."""

import re
from collections.abc import Iterable

# On text, these compute just what their language model does. Each is tested.
WRAPPER_TYPES = frozenset({"gemma3", "gemma4", "idefics3", "llava", "mistral3", "qwen3_5", "qwen3_5_moe", "smolvlm"})
# Where they keep its tensors, and where it would on its own.
TEXT_NAMES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
    r"^model\.text_model\.": "model.",
}
# Encoders, their projections into the text, and heads that only draft tokens.
_BESIDE_TEXT = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector|mtp)(\.|$)"
)


def is_picture_encoder(name: str) -> bool:
    return is_beside_text(name) and not re.match(r"(model\.)?(audio_|embed_audio|mtp)", name)


def is_beside_text(name: str) -> bool:
    """Of a tensor or a module, as a checkpoint or a LoRA names it."""
    return _BESIDE_TEXT.match(name) is not None


def text_names(names: Iterable[str]) -> dict[str, str]:
    """The language model's tensors, as they would be named if it were saved alone, and as they are."""
    found = {}
    for name in names:
        pattern = next((pattern for pattern in TEXT_NAMES if re.match(pattern, name)), None)
        if not is_beside_text(name):
            found[re.sub(pattern, TEXT_NAMES[pattern], name) if pattern else name] = name
    return found
