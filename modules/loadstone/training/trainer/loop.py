"""A run from start to end: its first vectors, the order of its samples, its checks and what it reports."""

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from loadstone.errors import LoadstoneError
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.tasks import Report
from loadstone.training.messages import Begun, Finished, Plan, Stepped, Update
from loadstone.training.trainer.dataset import Teacher
from loadstone.training.trainer.fit import Fit, mean_loss
from loadstone.training.trainer.loading import open_model
from loadstone.training.trainer.network import Network

_CHECKS, _LONGEST_UNCHECKED, _CHECKS_PER_REPLY = 8, 50, 3


def train(plan: Plan, sandbox: TemplateSandbox, send: Callable[[Update], None], report: Report) -> None:
    try:
        _train(plan, sandbox, send, report)
    except torch.OutOfMemoryError:
        raise LoadstoneError(
            "The GPU ran out of memory. Set checkpointing to on, lower pass_tokens or max_length, or unload the "
            "chat's model."
        ) from None


def _train(plan: Plan, sandbox: TemplateSandbox, send: Callable[[Update], None], report: Report) -> None:
    options, (model, device, notes) = plan.options, open_model(plan.load_plan, report)
    network = Network(model, options.pass_tokens or usual_pass_tokens(on_cpu=device == "CPU"))
    teacher = Teacher(plan, network, sandbox, options.vectors)
    start, start_notes = _start(plan, network, teacher)
    training_set = teacher.training_set(report)
    places = max(network.pass_tokens, options.vectors + max(len(sample.tokens) for sample in training_set.trained))
    crowded = network.backward_bytes(places) > plan.load_plan.free_memory // 2
    if options.checkpointing == "on" or (options.checkpointing == "auto" and crowded):
        network.recompute_layers()
        notes += ("Gradient checkpointing is on.",)
    fit = Fit(network, start, options.learning_rate, plan.resumed)

    report("Trying the model without a soft prompt", None)
    none, prompt_tokens = network.embed([]), len(teacher.tokenizer.split(plan.system_prompt))
    without = mean_loss(network, none, training_set.held_out)
    if not math.isfinite(without):
        raise LoadstoneError("The model's own scores are not numbers. Set precision to bf16 or fp32.")
    send(
        Begun(
            device,
            (*notes, *start_notes, *training_set.notes),
            fit.rate,
            without,
            training_set.held_out_examples,
            teacher.questions,
            teacher.replies(none),
            prompt_tokens,
        )
    )
    if plan.best:
        best, best_embeds = plan.best[0], torch.tensor(plan.best[1], device=network.device)
    else:
        best, best_embeds = mean_loss(network, fit.prompt_embeds, training_set.held_out), None
        send(Stepped(fit.state(), None, fit.checked(best), None))
    interval = min(math.ceil(options.steps / _CHECKS), _LONGEST_UNCHECKED)
    while fit.steps < options.steps:
        chosen = batch_indexes(len(training_set.trained), options.batch_size, fit.steps, options.seed)
        loss = fit.step([training_set.trained[index] for index in chosen], _schedule(fit.steps, options.steps))
        held_out, replies, last = None, None, fit.steps == options.steps
        if last or fit.steps % interval == 0:
            held_out = fit.checked(mean_loss(network, fit.prompt_embeds, training_set.held_out))
            if held_out < best:
                best, best_embeds = held_out, fit.prompt_embeds
            # The replies on show are those of the step that will be kept.
            if best_embeds is not None and (last or fit.steps % (interval * _CHECKS_PER_REPLY) == 0):
                replies, best_embeds = teacher.replies(best_embeds), None
        send(Stepped(fit.state(), loss, held_out, replies))
    send(Finished())


def usual_pass_tokens(*, on_cpu: bool) -> int:
    return 512 if on_cpu else 2048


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
        if plan.start.shape[1] != network.hidden_size:
            raise LoadstoneError(
                f"{options.start_from} is {plan.start.shape[1]} wide, and this model's embeddings are "
                f"{network.hidden_size} wide. Move it to this model first."
            )
        return torch.tensor(plan.start), notes
    if options.start_text:
        tokens: Sequence[int] = teacher.tokenizer.encode(options.start_text)
        if len(tokens) > options.vectors:
            notes = (f"start_text has {len(tokens)} tokens. The {options.vectors} vectors start from its first ones.",)
    elif options.start == "data":
        tokens = teacher.own_words(options.vectors)
    else:
        tokens = random.Random(options.seed).choices(network.common_tokens, k=options.vectors)
    return network.embed([tokens[at % len(tokens)] for at in range(options.vectors)]), notes
