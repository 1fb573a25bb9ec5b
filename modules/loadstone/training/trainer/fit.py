"""One step of training, and its loss. The model stays frozen, and what is trained stays in float32."""

import math
from collections.abc import Sequence

import torch

from loadstone.errors import DivergedError, LoadstoneError
from loadstone.training.messages import State
from loadstone.training.samples import Sample
from loadstone.training.trainer.learners import Learner, root_mean_square
from loadstone.training.trainer.network import Network

_LARGEST_GROWTH = 1000
_FLOAT16_SCALES = (1024, 16, 0.25)  # small gradients vanish unless the loss is scaled up, and large ones overflow


class Fit:
    def __init__(
        self, network: Network, learner: Learner, start: torch.Tensor, rate: float | None, resumed: State | None
    ) -> None:
        self._network, self._learner, self.steps = network, learner, resumed.step if resumed else 0
        self.rate = rate or learner.usual_rate
        start = torch.tensor(resumed.values) if resumed else start
        self.values = start.to(network.device, torch.float32)
        memory = torch.tensor(resumed.memory) if resumed else learner.first_memory(self.values)
        self._memory = memory.to(network.device)

    def step(self, batch: Sequence[Sample], rate_share: float, gap: int = 0) -> float:
        """`gap` is how many positions are left out after the prefix."""
        for scale in _FLOAT16_SCALES if self._network.dtype == torch.float16 else (1,):
            loss, gradient = self._gradient(batch, scale, gap)
            if usable := bool(gradient.isfinite().all()):
                break
        self.steps += 1
        if not usable:
            raise self._diverged("its gradient is no longer a number")
        direction, self._memory = self._learner.direction(gradient / scale, self._memory, self.steps - 1)
        moved = self.values - self.rate * rate_share * direction
        if not root_mean_square(moved) <= _LARGEST_GROWTH * self._learner.usual_size:
            raise self._diverged("its values have grown out of all proportion")
        self.values = self._learner.bounded(moved)
        return self.checked(loss)

    def checked(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise self._diverged("its loss is no longer a number")
        return loss

    def state(self) -> State:
        return State(self.steps, self.values.contiguous().cpu().numpy(), self._memory.contiguous().cpu().numpy())

    @property
    def state_bytes(self) -> int:
        return int(self.values.nbytes + self._memory.nbytes)

    def _gradient(self, batch: Sequence[Sample], scale: float, gap: int) -> tuple[float, torch.Tensor]:
        """The batch's mean loss, and its gradient, accumulated over as many passes as the batch needs."""
        values = self.values.detach().requires_grad_()
        count, total = sum(len(sample.scored) for sample in batch), 0.0
        for samples, logits in self._network.passes(self._learner.apply(values), batch, gap):
            loss = summed_loss(samples, logits) / count
            if not loss.requires_grad:
                raise LoadstoneError("No gradient comes back through this model. Set precision to fp32 or bf16.")
            (loss * scale).backward()
            total += loss.item()
        return total, values.grad

    def _diverged(self, how: str) -> DivergedError:
        cure = f"Start again with a learning_rate below {self.rate:g}."
        if self._network.dtype == torch.float16:
            cure += " If that does not help, set precision to bf16 or fp32."
        return DivergedError(f"The run diverged at step {self.steps}: {how}. {cure}")


def summed_loss(samples: Sequence[Sample], logits: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, or for a sample that has a teacher, the KL from it."""

    def each_token(values: Sequence[float]) -> torch.Tensor:
        counts = torch.tensor([len(sample.scored) for sample in samples])
        return torch.tensor(values).repeat_interleave(counts).to(logits.device)

    logprobs, weights = logits.log_softmax(1), each_token([sample.weight for sample in samples])
    is_taught = each_token([sample.teacher is not None for sample in samples])
    targets = torch.tensor([sample.tokens[at] for sample in samples for at in sample.scored], device=logits.device)
    total = -(logprobs.gather(1, targets[:, None])[:, 0] * weights)[~is_taught].sum()
    if teachers := [sample.teacher for sample in samples if sample.teacher]:
        choices, wanted = (torch.cat(parts).to(logits.device) for parts in zip(*teachers, strict=True))
        total = total + (_divergences(wanted, logprobs[is_taught.nonzero(), choices]) * weights[is_taught]).sum()
    return total


def _divergences(wanted: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Over the teacher's likeliest tokens, with all the others counted as one."""
    wanted_rest, own_rest = ((1 - logprobs.exp().sum(1)).clamp_min(1e-6) for logprobs in (wanted, own))
    return (wanted.exp() * (wanted - own)).sum(1) + wanted_rest * (wanted_rest / own_rest).log()


@torch.no_grad()
def mean_loss(network: Network, prefix: torch.Tensor, samples: Sequence[Sample]) -> float:
    total = sum(float(summed_loss(some, logits)) for some, logits in network.passes(prefix, samples))
    return total / sum(len(sample.scored) for sample in samples)
