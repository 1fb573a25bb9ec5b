"""Gives a transformers model embedding rows among its tokens.

`inputs_embeds` is not enough. Gemma 3n and 4 also look each id up in a table for every layer, others choose experts
by it, and some scale only the embeddings that they look up themselves. So the model is given ids, as for any text, and
the rows are written over what its embedding layer returns.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

_STAND_IN = 0  # the id of a row. llama.cpp takes the same, so a soft prompt means the same there
Part: TypeAlias = Sequence[int] | torch.Tensor  # token ids, or rows [count, width]


class MixedInput:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._table, self._device = model.get_input_embeddings(), device
        # Falcon-H1 scales what its table returns, and its GGUFs hold a table that is scaled already.
        self._scale = model.config.embedding_multiplier if model.config.model_type == "falcon_h1" else 1
        self._calls_table = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a first pass over tokens. A model's own code may read the table's weights without calling it."""
        calls: list[None] = []
        with self._table.register_forward_hook(lambda *_: calls.append(None)):
            yield
        self._calls_table = bool(calls)

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        """The rows that stand for these tokens."""
        return self._table(torch.tensor(tokens, dtype=torch.long, device=self._device)) * self._scale

    @contextmanager
    def arguments(self, parts: Sequence[Part]) -> Iterator[dict[str, torch.Tensor]]:
        """For one forward pass, inside the block."""
        ids: list[int] = []
        prompt_embeds: list[tuple[int, torch.Tensor]] = []
        for part in parts:
            if isinstance(part, torch.Tensor) and len(part):
                prompt_embeds.append((len(ids), part))
                ids += [_STAND_IN] * len(part)
            else:
                ids.extend(part)
        tokens = torch.tensor([ids], device=self._device)

        def with_prompt_embeds(embeds: torch.Tensor) -> torch.Tensor:
            embeds = embeds.clone()
            for start, part in prompt_embeds:
                embeds.view(len(ids), -1)[start : start + len(part)] = (part / self._scale).to(embeds)
            return embeds

        def once(_module: object, _inputs: object, embeds: torch.Tensor) -> torch.Tensor:
            hook.remove()  # when layers are streamed, another pass starts before this one ends
            return with_prompt_embeds(embeds)

        if not prompt_embeds:
            yield {"input_ids": tokens}
        elif self._calls_table:
            with self._table.register_forward_hook(once) as hook:
                yield {"input_ids": tokens}
        else:
            yield {"inputs_embeds": with_prompt_embeds(self._table(tokens))}
