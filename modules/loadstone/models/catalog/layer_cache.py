"""What each layer of a model keeps between steps, whichever runtime runs it."""

from dataclasses import dataclass

MOST_LAYERS = 1024  # a header that claims more describes no real model


@dataclass(frozen=True)
class LayerCache:
    """Counts of numbers, not bytes. A layer that reads another's keys and values keeps none."""

    keys: int = 0  # for each token. MLA's latent vector counts here, and it has no values
    values: int = 0
    window: int = 0  # how many tokens back it looks. 0: all
    state: int = 0  # a recurrent layer's, for each sequence

    @property
    def per_token(self) -> int:
        return self.keys + self.values

    @property
    def is_latent(self) -> bool:
        return bool(self.keys) and not self.values


def ssm_state(kernel: int, inner: int, state_size: int, groups: int) -> int:
    """Of a Mamba or a gated DeltaNet layer: its convolution's last inputs, and the state proper."""
    return max(0, kernel - 1) * (inner + 2 * groups * state_size) + inner * state_size


def kda_state(kernel: int, heads: int, head_dim: int) -> int:
    """Of a layer of Kimi's delta attention, which has a convolution for each of queries, keys and values."""
    return ssm_state(kernel or 4, heads * head_dim, head_dim, heads)
