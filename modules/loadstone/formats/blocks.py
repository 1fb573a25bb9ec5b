"""Finds a model's stack of layers among its tensors, by their names."""

import re
from collections import Counter
from collections.abc import Mapping

_NUMBERED = re.compile(r"(.*?)\.(\d{1,3})\.")


def find_blocks(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Each block's path, in order, with its tensors. Of several stacks, as beside an image encoder, the largest."""
    matches = {name: match for name in sorted(sizes) if (match := _NUMBERED.match(name))}
    stacks: Counter[str] = Counter()
    for name, match in matches.items():
        stacks[match[1]] += sizes[name]
    blocks: dict[int, list[str]] = {}
    stack = max(stacks, key=stacks.__getitem__, default="")
    for name, match in matches.items():
        if match[1] == stack:
            blocks.setdefault(int(match[2]), []).append(name)
    return {f"{stack}.{number}": blocks[number] for number in sorted(blocks)}
