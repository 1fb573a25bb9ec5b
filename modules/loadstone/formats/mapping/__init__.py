"""How a transformers checkpoint's config and tensors become a GGUF model's.

These mappings need no PyTorch. Each is all or nothing: whatever it does not understand raises `UnmappableError`, and
the model is left to llama.cpp's converter.
"""

from dataclasses import replace

from loadstone.errors import BadFileError
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.mapping.decoders import DECODERS
from loadstone.formats.mapping.gpt2 import map_gpt2
from loadstone.formats.mapping.rules import Config, GgufMapping, UnmappableError
from loadstone.formats.tensors import FLOAT_TYPES
from loadstone.units import format_names

MAPPERS = DECODERS | {"gpt2": map_gpt2}


def map_checkpoint(checkpoint: Checkpoint) -> GgufMapping:
    kind = str(checkpoint.config.get("model_type"))
    if checkpoint.bitsandbytes:
        raise UnmappableError("GGUF has no blocks for bitsandbytes' weights")
    if kind not in MAPPERS or checkpoint.scaled:
        raise UnmappableError(f"there is no tested mapping for {checkpoint.scaled or f'the {kind} architecture'}")
    config = Config(checkpoint.config, {*checkpoint.plain, *checkpoint.packed})
    try:
        mapping = MAPPERS[kind](config)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, AttributeError, OverflowError) as error:
        raise UnmappableError(f"its config.json has a missing or unusable value ({error})") from None
    config.finish()
    return _fitted(mapping, checkpoint)


def _fitted(mapping: GgufMapping, checkpoint: Checkpoint) -> GgufMapping:
    plain, packed = checkpoint.plain, checkpoint.packed
    surplus = {*plain, *packed} - {rule.source for rule in mapping.rules}
    surplus = {name for name in surplus if not name.startswith(mapping.unused_prefixes)}
    # Early GPTQ tools gave every layer a bias, and filled those that it did not need with zeros.
    biases = surplus & {f"{layer.path}.bias" for layer in packed.values()}
    if unknown := sorted(surplus - biases):
        raise UnmappableError(f"it has tensors that the mapping does not know: {format_names(unknown, 3)}")
    if missing := [rule.source for rule in mapping.rules if rule.source not in plain and rule.source not in packed]:
        raise BadFileError(f"{checkpoint.lacks(missing)} Download the model again.")
    shape: tuple[int, ...]
    for rule in mapping.rules:
        if layer := packed.get(rule.source):
            found, shape = checkpoint.tensors[f"{layer.path}.{layer.layout.suffixes[0]}"], (layer.outputs, layer.inputs)
        else:
            found = plain[rule.source]
            shape = found.shape[:: -1 if rule.transposed else 1]
            if found.dtype not in FLOAT_TYPES:
                raise UnmappableError(f"{rule.source} is stored as {found.dtype}")
        if shape != rule.shape:
            raise BadFileError(
                f"{rule.source} in {found.path.name} has shape {list(shape)}, but config.json calls for "
                f"{list(rule.shape)}. Use the config.json that came with these weights."
            )
    return replace(mapping, must_be_zero=tuple(sorted(biases)))
