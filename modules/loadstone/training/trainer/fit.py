"""One step of training, and its loss. The model stays frozen, and the rows stay in float32."""

import math
from collections.abc import Sequence

import torch

from loadstone.errors import DivergedError, LoadstoneError
from loadstone.training.messages import State
from loadstone.training.samples import Sample
from loadstone.training.trainer.network import Network
from loadstone.training.trainer.optimizer import whitened_step

# Both are shares of the embeddings' root mean square, which differs a hundredfold between models.
_RATE, _LARGEST_GROWTH = 0.1, 1000
_FLOAT16_SCALES = (1024, 16, 0.25)  # small gradients vanish unless the loss is scaled up, and large ones overflow


class Fit:
    def __init__(self, network: Network, start: torch.Tensor, rate: float | None, resumed: State | None) -> None:
        self._network, self.steps = network, resumed.step if resumed else 0
        self._usual = _root_mean_square(network.embed(network.common_tokens))
        self.rate = rate or float(f"{_RATE * self._usual:.2g}")
        self.prompt_embeds = (torch.tensor(resumed.prompt_embeds) if resumed else start).to(
            network.device, torch.float32
        )
        self._memory = (
            torch.tensor(resumed.memory).to(network.device) if resumed else torch.zeros_like(self.prompt_embeds)
        )

    def step(self, batch: Sequence[Sample], rate_share: float) -> float:
        for scale in _FLOAT16_SCALES if self._network.dtype == torch.float16 else (1,):
            loss, gradient = self._gradient(batch, scale)
            if usable := bool(gradient.isfinite().all()):
                break
        self.steps += 1
        if not usable:
            raise self._diverged("its gradient is no longer a number")
        direction, self._memory = whitened_step(gradient, self._memory)
        self.prompt_embeds = self.prompt_embeds - self.rate * rate_share * direction
        if not _root_mean_square(self.prompt_embeds) <= _LARGEST_GROWTH * self._usual:
            raise self._diverged("its vectors have grown out of all proportion")
        return self.checked(loss)

    def checked(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise self._diverged("its loss is no longer a number")
        return loss

    def state(self) -> State:
        return State(self.steps, self.prompt_embeds.cpu().numpy(), self._memory.cpu().numpy())

    def _gradient(self, batch: Sequence[Sample], scale: float) -> tuple[float, torch.Tensor]:
        """It adds up over as many passes as the batch needs."""
        rows, count, total = (
            self.prompt_embeds.detach().requires_grad_(),
            sum(len(sample.scored) for sample in batch),
            0.0,
        )
        for samples, logits in self._network.passes(rows, batch):
            loss = summed_loss(samples, logits) / count
            if not loss.requires_grad:
                raise LoadstoneError("No gradient comes back through this model. Set precision to fp32 or bf16.")
            (loss * scale).backward()
            total += loss.item()
        return total, rows.grad

    def _diverged(self, how: str) -> DivergedError:
        half = " If that does not help, set precision to bf16 or fp32." * (self._network.dtype == torch.float16)
        return DivergedError(
            f"The run diverged at step {self.steps}: {how}. Start again with a learning_rate below {self.rate:g}.{half}"
        )


def summed_loss(samples: Sequence[Sample], logits: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, or where there is a teacher, the KL from it, with its unlikely tokens counted as one."""
    teachers = [sample.teacher for sample in samples if sample.teacher]
    if not teachers:
        targets = torch.tensor([sample.tokens[at] for sample in samples for at in sample.scored], device=logits.device)
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    choices, wanted = (torch.cat(parts).to(logits.device) for parts in zip(*teachers, strict=True))
    own = logits.gather(1, choices) - logits.logsumexp(1, keepdim=True)
    wanted_rest, own_rest = ((1 - logprobs.exp().sum(1)).clamp_min(1e-6) for logprobs in (wanted, own))
    return (wanted.exp() * (wanted - own)).sum() + (wanted_rest * (wanted_rest / own_rest).log()).sum()


@torch.no_grad()
def mean_loss(network: Network, rows: torch.Tensor, samples: Sequence[Sample]) -> float:
    total = sum(float(summed_loss(some, logits)) for some, logits in network.passes(rows, samples))
    return total / sum(len(sample.scored) for sample in samples)


def _root_mean_square(rows: torch.Tensor) -> float:
    return float(rows.float().square().mean().sqrt())
