"""A loaded embedding or rerank model, as the web process sees it."""

import queue
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from loadstone.engine.encoding.encoder import Encoded, EncodeRequest, Input
from loadstone.engine.encoding.pooling import sigmoid, unit_length
from loadstone.engine.encoding.worker import serve_encoder
from loadstone.engine.events import Failure, Waiting
from loadstone.engine.request import Request
from loadstone.engine.runtime import FloatArray
from loadstone.errors import LoadError, LoadstoneError
from loadstone.formats.sentence_transformers import Recipe
from loadstone.models.catalog.entry import ModelTask
from loadstone.models.loaders.encoders import KIND_NAMES
from loadstone.models.local import LocalModel
from loadstone.models.plan import LoadPlan
from loadstone.process.child import Parent
from loadstone.runtimes.configs import LlamaCppConfig, TorchConfig
from loadstone.runtimes.encoders import open_encoder
from loadstone.tasks import Task

_VERBS = {"generate": "write text", "embed": "give embeddings", "rerank": "rerank"}
# For each kind of input, the names that models give to its prompt.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}  # other APIs' words


def require_task(name: str, has: ModelTask, wanted: ModelTask) -> None:
    if has != wanted:
        raise _wrong_task(name, has, wanted)


def _wrong_task(name: str, has: ModelTask, wanted: ModelTask) -> LoadError:
    return LoadError(f"{name} is {KIND_NAMES[has]}, which cannot {_VERBS[wanted]}. Choose {KIND_NAMES[wanted]}.")


def ranking(logits: FloatArray, *, raw: bool = False) -> list[tuple[int, float]]:
    """Each document's index, with its logit or its score from 0 to 1. The most relevant come first."""
    scores = (logits if raw else sigmoid(logits.astype(np.float64))).tolist()
    return [(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()]


class EncoderModel(LocalModel):
    @property
    def recipe(self) -> Recipe:
        assert self.load_plan.recipe is not None
        return self.load_plan.recipe

    @property
    def dimensions(self) -> int:
        return self.runtime.hidden_size

    def embed(
        self,
        inputs: Sequence[Input],
        *,
        input_type: str | None = None,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
        task: Task | None = None,
    ) -> Encoded:
        """`input_type` chooses among its prompts. Without `normalize`, the vectors are as its steps leave them."""
        require_task(self.name, self.recipe.task, "embed")
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            raise LoadstoneError(f"`dimensions` must be from 1 to {self.dimensions:,} for {self.name}.")
        encoded = self._run(EncodeRequest(inputs, None, self._prompt(input_type), truncate), task)
        vectors = encoded.values[:, :dimensions]
        return replace(encoded, values=unit_length(vectors) if normalize else vectors)

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, task: Task | None = None
    ) -> Encoded:
        """Its values are a logit for each document."""
        require_task(self.name, self.recipe.task, "rerank")
        encoded = self._run(EncodeRequest(documents, query, self.recipe.default_prompt, truncate), task)
        return replace(encoded, values=encoded.values[:, 0])

    def count(self, texts: Sequence[str], input_type: str | None = None, task: Task | None = None) -> list[int]:
        """Each text's tokens, as `embed` would read it. One that is far past the limit is not counted to its end."""
        return self._run(EncodeRequest(texts, None, self._prompt(input_type), only_count=True), task).lengths

    def encode(self, text: str, most: int | None = None) -> tuple[int, ...]:
        raise _wrong_task(self.name, self.recipe.task, "generate")

    def pieces(self, tokens: tuple[int, ...]) -> tuple[bytes, ...]:
        raise _wrong_task(self.name, self.recipe.task, "generate")

    def check(self, request: Request) -> None:
        raise _wrong_task(self.name, self.recipe.task, "generate")

    def _work(self, load_plan: LoadPlan) -> Callable[[Parent], None]:
        assert isinstance(load_plan.runtime_config, LlamaCppConfig | TorchConfig)
        return partial(serve_encoder, partial(open_encoder, load_plan.runtime_config, self.recipe), self.recipe)

    def _prompt(self, input_type: str | None) -> str:
        prompts = self.recipe.prompts
        if input_type is None or input_type in prompts:
            return self.recipe.default_prompt if input_type is None else prompts[input_type]
        if (names := _PROMPT_NAMES.get(_INPUT_TYPES.get(input_type, input_type))) is None:
            known = ", ".join(dict.fromkeys((*_PROMPT_NAMES, *prompts)))
            raise LoadstoneError(f"{self.name} has no `input_type` '{input_type[:60]}'. Choose from {known}.")
        return next((prompts[name] for name in names if name in prompts), self.recipe.default_prompt)

    def _run(self, request: EncodeRequest, task: Task | None) -> Encoded:
        """`task` is told the share that is done, and can cancel it."""
        task = task or Task("Embedding")
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        number = self._ask(request, answers.put)
        try:
            while isinstance(answer := task.receive(answers), Waiting):
                task.report(task.detail, answer.read)
        except BaseException:
            self._child.send((number, None))
            raise
        if isinstance(answer, list):
            encoded: Encoded = answer[0]
            return encoded
        raise answer.error if isinstance(answer, Failure) else answer
