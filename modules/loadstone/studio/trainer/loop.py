"""Fits the rows. The model stays frozen, and the rows and their optimizer stay in float32."""

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from loadstone.chat.sandbox import TemplateSandbox
from loadstone.errors import DivergedError, LoadstoneError
from loadstone.studio.messages import Begun, Finished, Plan, State, Stepped, Update
from loadstone.studio.samples import Sample
from loadstone.studio.trainer.lessons import Teacher
from loadstone.studio.trainer.loading import open_route
from loadstone.studio.trainer.network import Network
from loadstone.tasks import Report

_CPU_PASS, _GPU_PASS = 512, 2048
_RATE = 0.3  # of the embeddings' root mean square, which differs a hundredfold between models
_CHECKS, _LONGEST_UNCHECKED, _CHECKS_PER_REPLY = 10, 50, 3
_COMMON_TOKENS = range(300, 5000)  # past the bytes and control tokens, and before the rare words
_LARGEST_GROWTH = 1000  # times the embeddings' size


def train(plan: Plan, sandbox: TemplateSandbox, send: Callable[[Update], None], report: Report) -> None:
    try:
        _train(plan, sandbox, send, report)
    except torch.OutOfMemoryError:
        raise LoadstoneError(
            "The GPU ran out of memory. Set checkpointing to on, lower pass_tokens or max_length, or unload the "
            "chat's model."
        ) from None


def _train(plan: Plan, sandbox: TemplateSandbox, send: Callable[[Update], None], report: Report) -> None:
    options, (model, device, notes) = plan.options, open_route(plan.route, report)
    network = Network(model, options.pass_tokens or (_CPU_PASS if device == "CPU" else _GPU_PASS))
    teacher = Teacher(plan, network, sandbox, options.vectors)
    start, start_notes = _start(plan, network, teacher)
    lessons = teacher.lessons(report)
    places = max(network.pass_tokens, options.vectors + max(len(sample.tokens) for sample in lessons.trained))
    crowded = network.backward_bytes(places) > plan.route.spare_memory // 2
    if options.checkpointing == "on" or (options.checkpointing == "auto" and crowded):
        network.recompute_layers()
        notes += ("Gradient checkpointing is on.",)
    fit = Fit(network, start, options.learning_rate, plan.resumed)

    report("Trying the model without a soft prompt", None)
    none, prompt_tokens = network.embed([]), len(teacher.vocabulary.split(plan.system_prompt))
    without = mean_loss(network, none, lessons.held_out)
    if not math.isfinite(without):
        raise LoadstoneError("The model's own scores are not numbers. Set precision to bf16 or fp32.")
    send(
        Begun(
            device, (*notes, *start_notes, *lessons.notes), fit.rate, without, lessons.held_out_examples,
            teacher.questions, teacher.replies(none), prompt_tokens,
        )
    )  # fmt: skip
    best = plan.best_loss
    if plan.resumed is None:
        best = mean_loss(network, fit.rows, lessons.held_out)
        send(Stepped(fit.state(), None, fit.checked(best), None))
    interval, best_rows = min(math.ceil(options.steps / _CHECKS), _LONGEST_UNCHECKED), None
    while fit.steps < options.steps:
        chosen = batch_indexes(len(lessons.trained), options.batch_size, fit.steps, options.seed)
        loss = fit.step([lessons.trained[index] for index in chosen], _schedule(fit.steps, options.steps))
        held_out, replies, last = None, None, fit.steps == options.steps
        if last or fit.steps % interval == 0:
            held_out = fit.checked(mean_loss(network, fit.rows, lessons.held_out))
            if held_out < best:
                best, best_rows = held_out, fit.rows.detach().clone()
            # The replies on show are those of the step that will be kept.
            if best_rows is not None and (last or fit.steps % (interval * _CHECKS_PER_REPLY) == 0):
                replies, best_rows = teacher.replies(best_rows), None
        send(Stepped(fit.state(), loss, held_out, replies))
    send(Finished())


class Fit:
    def __init__(self, network: Network, start: torch.Tensor, rate: float | None, resumed: State | None) -> None:
        self._network, self.steps = network, resumed.step if resumed else 0
        self._usual = _root_mean_square(network.embed(_common_tokens(network)))
        self.rate = rate or float(f"{_RATE * self._usual:.2g}")
        self.rows = (torch.tensor(resumed.rows) if resumed else start).to(network.device, torch.float32, copy=True)
        self._optimizer = torch.optim.Adam([self.rows.requires_grad_()], self.rate, betas=(0.9, 0.99))
        moments = torch.tensor(resumed.moments) if resumed else torch.zeros(2, *start.shape)
        self._moments = moments.to(network.device)
        self._optimizer.state[self.rows] = {
            "step": torch.tensor(float(self.steps)), "exp_avg": self._moments[0], "exp_avg_sq": self._moments[1],
        }  # fmt: skip
        # Small gradients vanish in float16 unless the loss is scaled up.
        self._scaler = torch.amp.GradScaler(network.device.type, 1024.0, enabled=network.dtype == torch.float16)

    def step(self, batch: Sequence[Sample], rate_share: float) -> float:
        """The gradient adds up over as many passes as the batch needs."""
        count, total = sum(len(sample.scored) for sample in batch), 0.0
        for samples, logits in self._network.passes(self.rows, batch):
            loss = summed_loss(samples, logits) / count
            if not loss.requires_grad:
                raise LoadstoneError("No gradient comes back through this model. Set precision to fp32 or bf16.")
            self._scaler.scale(loss).backward()
            total += loss.item()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_([self.rows], 1.0)
        self._optimizer.param_groups[0]["lr"] = self.rate * rate_share
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.steps += 1
        if not _root_mean_square(self.rows) <= _LARGEST_GROWTH * self._usual:
            raise self._diverged("its vectors have grown out of all proportion")
        return self.checked(total)

    def checked(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise self._diverged("its loss is no longer a number")
        return loss

    def state(self) -> State:
        return State(self.steps, *(x.detach().cpu().numpy().copy() for x in (self.rows, self._moments)))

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


def batch_indexes(count: int, size: int, step: int, seed: int) -> list[int]:
    """Each round over the samples has an order of its own, so that any step can be reached without those before."""
    return [_order(count, seed, at // count)[at % count] for at in range(step * size, (step + 1) * size)]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, round_: int) -> list[int]:
    return random.Random(f"{seed} {round_}").sample(range(count), count)


def _schedule(step: int, steps: int) -> float:
    """Up over three steps, level for half of the run, and then down."""
    return min((step + 1) / 3, 1, 0.05 + 2 * (1 - step / steps))


def _start(plan: Plan, network: Network, teacher: Teacher) -> tuple[torch.Tensor, tuple[str, ...]]:
    options, notes = plan.options, tuple[str, ...]()
    if plan.start is not None:
        if plan.start.shape[1] != network.width:
            raise LoadstoneError(
                f"{options.start_from} is {plan.start.shape[1]} wide, and this model's embeddings are {network.width} "
                "wide. Move it to this model first."
            )
        return torch.tensor(plan.start), notes
    if options.start_text:
        tokens: Sequence[int] = teacher.vocabulary.encode(options.start_text)
        if len(tokens) > options.vectors:
            notes = (f"start_text has {len(tokens)} tokens. The {options.vectors} vectors start from its first ones.",)
    elif plan.system_prompt:
        tokens = teacher.full_prompt(plan.trained[0])  # with the template's opening, as the model is used to
    else:
        tokens = random.Random(options.seed).choices(_common_tokens(network), k=options.vectors)
    return network.embed([tokens[at % len(tokens)] for at in range(options.vectors)]), notes


def _common_tokens(network: Network) -> range:
    return range(_COMMON_TOKENS.start, min(_COMMON_TOKENS.stop, network.vocabulary_size)) or range(
        network.vocabulary_size
    )


def _root_mean_square(rows: torch.Tensor) -> float:
    return float(rows.detach().float().square().mean().sqrt())
