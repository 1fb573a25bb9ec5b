"""What is trained, and how a gradient moves it: embeddings, a deep prefix or a LoRA. Each is one float32 tensor."""

from abc import ABC, abstractmethod

import torch
from torch.nn.functional import normalize, pad

from loadstone.training.trainer.network import Network

_MOMENTUM = 0.8
_REMEMBERED_ROWS = 512
_LEAST_NORM = 1e-18  # below it, squares underflow: a norm would come out too small, and a step too large


class Learner(ABC):
    usual_rate: float
    usual_size: float  # the root mean square of sound values

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """Make the network use these values. Returns what goes in front of its input."""
        return values

    @abstractmethod
    def first_memory(self, values: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def direction(self, gradient: torch.Tensor, memory: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """What to go against, at a learning rate of 1, and the optimizer's memory for the next step."""

    def bounded(self, values: torch.Tensor) -> torch.Tensor:
        """After a step."""
        return values

    def schedule(self, progress: float) -> float:
        """The share of the learning rate: level for half of the run, and then down."""
        return min(1, 0.05 + 2 * (1 - progress))


class Embeddings(Learner):
    def __init__(self, network: Network) -> None:
        self.usual_size = root_mean_square(network.embed(network.common_tokens))  # differs a hundredfold by model
        self.usual_rate = float(f"{0.1 * self.usual_size:.2g}")

    def first_memory(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values)

    def direction(self, gradient: torch.Tensor, memory: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        return whitened_step(gradient, memory)


class _KeysAndValues(Learner):
    """Its learning rate is a share of how much each head's keys, or values, differ from token to token."""

    _DECAY, _FLOOR = 0.95, 0.01

    def __init__(self, network: Network) -> None:
        usual = network.cache_after(network.common_tokens[:64])[1:]
        self.usual_size = root_mean_square(usual)
        self._spread = usual.var(0).mean(-1).sqrt()[..., None, None]

    def first_memory(self, values: torch.Tensor) -> torch.Tensor:
        """For each head's keys and for its values: the momentum of each slot, then the gradients' second moment."""
        slots, *heads, size = values.shape
        return values.new_zeros(*heads, slots + size, size)

    def schedule(self, progress: float) -> float:
        return min(1, 1.03 - progress)

    def _whitened(self, gradient: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One-sided Shampoo. A key's gradient is a sum of queries, and those are much alike: Adam would move a slot
        towards every question at once. Whitening leaves what tells the questions apart. Slots come last but one."""
        gradient = gradient.movedim(0, -2).clone()
        slots = gradient.shape[-2]
        if slots > 1:
            gradient[..., 0, :] = 0  # the first slot is where heads with nothing to look for rest: the attention sink
        gradient /= gradient.norm().clamp_min(_LEAST_NORM)
        momentum = torch.lerp(gradient, memory[..., :slots, :], _MOMENTUM)
        moment = self._DECAY * memory[..., slots:, :] + gradient.mT @ gradient
        # On the CPU, as CUDA takes these many small matrices one by one, and Apple's GPUs not at all.
        scaled = moment / moment.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None].clamp_min(1e-30)
        sizes, axes = (part.to(gradient.device) for part in torch.linalg.eigh(scaled.cpu()))
        whitening = (axes * (sizes.clamp_min(0) + self._FLOOR).rsqrt()[..., None, :]) @ axes.mT
        return torch.lerp(gradient, momentum, _MOMENTUM) @ whitening, torch.cat([momentum, moment], -2)


class DeepPrefix(_KeysAndValues):
    """Starts as the keys and values of real tokens. Every slot moves as far at every step."""

    usual_rate = 0.11
    _REACH = 1.15

    def direction(self, gradient: torch.Tensor, memory: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        whitened, memory = self._whitened(gradient, memory)
        direction = normalize(whitened, dim=-1, eps=_LEAST_NORM) * gradient.shape[-1] ** 0.5 * self._spread
        return direction.movedim(-2, 0), memory

    def bounded(self, values: torch.Tensor) -> torch.Tensor:
        """Slots stay about as far from each other as real tokens are. Keys that grow take all of the attention or
        none, no gradient reaches them, and a long run falls apart."""
        sink, slots = values[:1], values[1:]
        middle, reach = slots.mean(0), self._REACH * self._spread[..., 0] * values.shape[-1] ** 0.5
        offsets = slots - middle
        shares = (reach / offsets.norm(dim=-1, keepdim=True).clamp_min(1e-30)).clamp_max(1)
        return torch.cat([sink, middle + offsets * shares])


class AimedPrefix(_KeysAndValues):
    """Starts with keys that are aimed at a document's tokens. A step moves the slots that its samples used, and
    leaves the rest, which would otherwise drift and forget until their own statements came round again."""

    _KEYS_SHARE, _SIZE_DECAY = 1 / 6, 0.98

    def __init__(self, network: Network, slots: int) -> None:
        super().__init__(network)
        # A step uses about as many slots however many there are, and they share the whole head's movement.
        self.usual_rate = float(f"{1.25 / max(slots, 100) ** 0.5:.2g}")
        self._spread[:, 0] *= self._KEYS_SHARE

    def first_memory(self, values: torch.Tensor) -> torch.Tensor:
        """With a last column for the mean square of each slot's recent directions."""
        return pad(super().first_memory(values), (0, 1))

    def direction(self, gradient: torch.Tensor, memory: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        slots, size = len(gradient), gradient.shape[-1]
        whitened, kept = self._whitened(gradient, memory[..., :-1])
        squares = torch.lerp(whitened.square().mean(-1, keepdim=True), memory[..., :slots, -1:], self._SIZE_DECAY)
        # Half of it is the head's, so that a slot which is never used does not have its noise scaled up.
        usual = (squares + squares.mean(-2, keepdim=True)) / 2 / (1 - self._SIZE_DECAY ** (step + 1))
        direction = whitened * (self._spread / usual.clamp_min(1e-30).sqrt())
        return direction.movedim(-2, 0), torch.cat([kept, pad(squares, (0, 0, 0, size))], -1)


def whitened_step(gradient: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The direction to go against, each row with a root mean square of 1, and the memory for the next step.

    It is momentum, whitened against recent gradients. A few directions make up most of every gradient, and hide the
    rest. A soft prompt is small enough to correct for that directly, which reaches Adam's loss in about two thirds
    of Adam's steps.

    `memory` is the momentum, then the recent gradients' rows. It starts as zeros, in the gradient's shape.
    """
    gradient = normalize(gradient, eps=_LEAST_NORM)
    momentum = torch.lerp(gradient, memory[: len(gradient)], _MOMENTUM)
    recent = torch.cat([memory[len(gradient) :], gradient])[-_REMEMBERED_ROWS:]
    # momentum @ inverse(I + recent.T @ recent), by Woodbury's identity, whose cost grows only linearly with hidden_size
    inner = recent @ recent.T + torch.eye(len(recent), device=recent.device)
    direction = momentum - torch.linalg.solve(inner, recent @ momentum.T).T @ recent
    return normalize(direction) * gradient.shape[1] ** 0.5, torch.cat([momentum, recent])


def root_mean_square(values: torch.Tensor) -> float:
    return float(values.float().square().mean().sqrt())
