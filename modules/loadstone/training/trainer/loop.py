"""A run from start to end: the order of its samples, its checks and what it reports."""

import math
import random
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import torch

from loadstone.errors import LoadstoneError
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.tasks import Report
from loadstone.training.messages import Begun, Finished, Plan, Stepped, Update
from loadstone.training.samples import Sample
from loadstone.training.trainer.dataset import Teacher, TrainingSet
from loadstone.training.trainer.deep import gap_at
from loadstone.training.trainer.fit import Fit, mean_loss
from loadstone.training.trainer.keys import READINGS, aimed_prefix
from loadstone.training.trainer.learners import AimedPrefix, DeepPrefix, Embeddings, Learner
from loadstone.training.trainer.loading import open_model
from loadstone.training.trainer.network import Network
from loadstone.training.trainer.start import first_values, is_aimed
from loadstone.units import MIB

_CHECKS, _LONGEST_UNCHECKED, _CHECKS_PER_REPLY = 8, 50, 3
_SMALL_STATE, _STATE_SECONDS = 32 * MIB, 20
_WARM_UP_STEPS = 3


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
    slots = 0 if options.kind == "lora" else options.vectors
    teacher = Teacher(plan, network, sandbox, slots)
    start, start_notes = first_values(plan, network, teacher) if slots else (network.embed([]), ())
    training_set = teacher.training_set(report)
    places = max(network.pass_tokens, slots + max(len(sample.tokens) for sample in training_set.trained))
    crowded = network.backward_bytes(places) > plan.load_plan.free_memory // 2
    if options.checkpointing == "on" or (options.checkpointing == "auto" and crowded):
        network.recompute_layers()
        notes += ("Gradient checkpointing is on.",)

    report("Trying the model as it is", None)
    none, prompt_tokens = network.embed([]), len(teacher.tokenizer.split(plan.system_prompt or plan.document))
    without, replies_without = mean_loss(network, none, training_set.held_out), teacher.replies(none)
    if not math.isfinite(without):
        raise LoadstoneError("The model's own scores are not numbers. Set precision to bf16 or fp32.")
    learner: Learner
    if options.kind == "lora":
        from loadstone.training.trainer.lora import LoraLearner  # only this needs PEFT

        learner = LoraLearner(model, network, options.rank, options.seed)
        start, layout = learner.start, learner.layout
    elif is_aimed(plan, network):
        learner, layout = AimedPrefix(network, slots), None
        if plan.start is None:
            progress = partial(report, "Sharing the text out among the slots")
            start = aimed_prefix(
                network, teacher.readings(READINGS), training_set.rehearsed, slots, options.seed, progress
            )
    else:
        learner, layout = DeepPrefix(network) if options.kind == "deep" else Embeddings(network), None
    fit = Fit(network, learner, start, options.learning_rate, plan.resumed)
    notes = (*notes, *start_notes, *training_set.notes)
    held_out, questions = training_set.held_out_examples, teacher.questions
    send(Begun(device, notes, fit.rate, without, held_out, questions, replies_without, prompt_tokens, layout))
    for stepped in _steps(plan, network, learner, fit, teacher, training_set):
        send(stepped)
    send(Finished())


def _steps(
    plan: Plan, network: Network, learner: Learner, fit: Fit, teacher: Teacher, training_set: TrainingSet
) -> Iterator[Stepped]:
    def held_out_loss() -> float:
        return fit.checked(mean_loss(network, learner.apply(fit.values), training_set.held_out))

    options, sent = plan.options, time.monotonic()
    if plan.best:
        best, best_values = plan.best[0], torch.tensor(plan.best[1], device=network.device)
    else:
        best, best_values = held_out_loss(), None
        yield Stepped(0, fit.state(), None, best, None)
    interval = min(math.ceil(options.steps / _CHECKS), _LONGEST_UNCHECKED)
    while fit.steps < options.steps:
        batch, gap = _batch(plan, training_set, fit.steps)
        rate_share = min((fit.steps + 1) / _WARM_UP_STEPS, learner.schedule(fit.steps / options.steps))
        loss = fit.step(batch, rate_share, gap)
        held_out, replies, last = None, None, fit.steps == options.steps
        if last or fit.steps % interval == 0:
            held_out = held_out_loss()
            if held_out < best or plan.document:
                best, best_values = held_out, fit.values
            # The replies on show are those of the step that will be kept.
            if best_values is not None and (last or fit.steps % (interval * _CHECKS_PER_REPLY) == 0):
                replies, best_values = teacher.replies(learner.apply(best_values)), None
        state = None
        if held_out is not None or fit.state_bytes <= _SMALL_STATE or time.monotonic() - sent > _STATE_SECONDS:
            state, sent = fit.state(), time.monotonic()
        yield Stepped(fit.steps, state, loss, held_out, replies)


def _batch(plan: Plan, training_set: TrainingSet, step: int) -> tuple[list[Sample], int]:
    """A step's samples, and the gap between the prefix and them."""
    options, batch = plan.options, list[Sample]()
    for samples, size in ((training_set.trained, options.batch_size), (training_set.rehearsed, options.rehearsal)):
        batch += [samples[index] for index in batch_indexes(len(samples), size, step, options.seed)] if samples else []
    return batch, gap_at(random.Random(f"{options.seed} {step}").random()) if options.kind == "deep" else 0


def usual_pass_tokens(*, on_cpu: bool) -> int:
    return 512 if on_cpu else 2048


def batch_indexes(count: int, size: int, step: int, seed: int) -> list[int]:
    """Each round over the samples has an order of its own, so that any step can be reached without those before."""
    return [_order(count, seed, at // count)[at % count] for at in range(step * size, (step + 1) * size)]


@lru_cache(maxsize=4)
def _order(count: int, seed: int, round_: int) -> list[int]:
    return random.Random(f"{seed} {round_}").sample(range(count), count)
