"""One step of training: its loss and its optimizer. The model stays frozen, and the soft prompt stays in float32."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from loadstone.errors import DivergedError, LoadstoneError
from loadstone.training.messages import State
from loadstone.training.samples import Sample
from loadstone.training.trainer.network import Network

# Both are shares of the embeddings' root mean square, which differs a hundredfold between models.
_RATE, _LARGEST_GROWTH = 0.1, 1000
_FLOAT16_SCALES = (1024, 16, 0.25)  # small gradients vanish unless the loss is scaled up, and large ones overflow
_MOMENTUM = 0.8
_REMEMBERED_ROWS = 512


class Fit:
    def __init__(self, network: Network, start: torch.Tensor, rate: float | None, resumed: State | None) -> None:
        self._network, self.steps = network, resumed.step if resumed else 0
        self._usual = _root_mean_square(network.embed(network.common_tokens))
        self.rate = rate or float(f"{_RATE * self._usual:.2g}")
        start = torch.tensor(resumed.prompt_embeds) if resumed else start
        self.prompt_embeds = start.to(network.device, torch.float32)
        memory = torch.tensor(resumed.memory) if resumed else torch.zeros_like(self.prompt_embeds)
        self._memory = memory.to(network.device)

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
        """The batch's mean loss, and its gradient, accumulated over as many passes as the batch needs."""
        prompt_embeds = self.prompt_embeds.detach().requires_grad_()
        count, total = sum(len(sample.scored) for sample in batch), 0.0
        for samples, logits in self._network.passes(prompt_embeds, batch):
            loss = summed_loss(samples, logits) / count
            if not loss.requires_grad:
                raise LoadstoneError("No gradient comes back through this model. Set precision to fp32 or bf16.")
            (loss * scale).backward()
            total += loss.item()
        return total, prompt_embeds.grad

    def _diverged(self, how: str) -> DivergedError:
        cure = f"Start again with a learning_rate below {self.rate:g}."
        if self._network.dtype == torch.float16:
            cure += " If that does not help, set precision to bf16 or fp32."
        return DivergedError(f"The run diverged at step {self.steps}: {how}. {cure}")


def whitened_step(gradient: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The direction to go against, each row with a root mean square of 1, and the memory for the next step.

    It is momentum, whitened against recent gradients. A few directions make up most of every gradient, and hide the
    rest. A soft prompt is small enough to correct for that directly, which reaches Adam's loss in about two thirds
    of Adam's steps.

    `memory` is the momentum, then the recent gradients' rows. It starts as zeros, in the gradient's shape.
    """
    gradient = normalize(gradient, eps=1e-30)
    momentum = torch.lerp(gradient, memory[: len(gradient)], _MOMENTUM)
    recent = torch.cat([memory[len(gradient) :], gradient])[-_REMEMBERED_ROWS:]
    # momentum @ inverse(I + recent.T @ recent), by Woodbury's identity, whose cost grows only linearly with hidden_size
    inner = recent @ recent.T + torch.eye(len(recent), device=recent.device)
    direction = momentum - torch.linalg.solve(inner, recent @ momentum.T).T @ recent
    return normalize(direction) * gradient.shape[1] ** 0.5, torch.cat([momentum, recent])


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
def mean_loss(network: Network, prompt_embeds: torch.Tensor, samples: Sequence[Sample]) -> float:
    total = sum(float(summed_loss(some, logits)) for some, logits in network.passes(prompt_embeds, samples))
    return total / sum(len(sample.scored) for sample in samples)


def _root_mean_square(values: torch.Tensor) -> float:
    return float(values.float().square().mean().sqrt())
