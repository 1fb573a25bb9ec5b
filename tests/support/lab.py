"""Short ways to give the lab a job."""

import pydoc_data.topics
import shutil
from types import SimpleNamespace

from loadstone.lab.corpus import Corpus
from loadstone.lab.windows import Text, Windowing
from loadstone.tasks import Task

ENGLISH = pydoc_data.topics.topics["class"]
CORPUS = Corpus("with.txt", (pydoc_data.topics.topics["compound"][:20_000],))
TEXT = Text("class.txt", ENGLISH, Windowing(window=100, windows=2, skip=70))


def evaluate(shared, *subjects, reference=None, text=TEXT):
    return list(shared.lab.evaluation.run(subjects, reference, text, Task("Measuring")))


def quantize(shared, name, method, corpus=None, results=None, task=None, **options):
    return shared.lab.quantize(name, method, options, corpus, results, task or Task("Quantizing"))


def full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
