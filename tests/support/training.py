"""Runs the trainer in the test's own process, which has imported torch already."""

from contextlib import closing
from dataclasses import replace

from loadstone.generation.sandbox import TemplateSandbox
from loadstone.message import Message
from loadstone.settings import Limits
from loadstone.tasks import Task
from loadstone.training.examples import Example
from loadstone.training.messages import Plan
from loadstone.training.options import TrainingOptions
from loadstone.training.plans import plan_training
from loadstone.training.trainer.loop import train

TOPICS = (
    "a class",
    "the name of a function",
    "it",
    "an object of a new type",
    "a list",
    "the loop",
    "this",
    "a module",
)
REPLY = "The value is None"
EXAMPLES = tuple(
    Example(topic, (Message("user", f"What is {topic}?"), Message("assistant", REPLY))) for topic in TOPICS
)


def plan_training_load(shared, name, precision="auto", device="cpu", **described):
    job = shared.models.context_beside(name, {"device": device}, Task("Planning"))
    return plan_training(replace(job, **described), precision, job.loader)


def trained(route, *, examples=EXAMPLES, system_prompt="", rows=None, **options):
    """What the trainer sent: its opening, and each step from 0."""
    plan = Plan(
        route, TrainingOptions(**{"steps": 6, "vectors": 4} | options), examples[2:], examples[:2], system_prompt, rows
    )
    updates = []
    with closing(TemplateSandbox(Limits())) as sandbox:
        train(plan, sandbox, updates.append, lambda *_: None)
    return updates[0], updates[1:-1]


def ended(started):
    run, task = started
    assert task.ended.wait(300)
    return run, task
