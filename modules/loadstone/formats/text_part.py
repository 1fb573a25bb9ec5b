"""Tells a language model's tensors from those of the encoders that a vision or audio model wraps around it."""

import re

# Encoders, their projections into the text, and heads that only draft tokens.
_BESIDE_TEXT = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector|mtp)(\.|$)"
)


def is_beside_text(name: str) -> bool:
    """Of a tensor or a module, as a checkpoint or a LoRA names it."""
    return _BESIDE_TEXT.match(name) is not None
