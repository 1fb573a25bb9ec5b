"""`loadstone.load`: one model in a worker process, with no server and no stored chats."""

import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from loadstone._python_api.places import PathLike, manager_for, settings_for
from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.request import Request
from loadstone.engine.runtime import FloatArray
from loadstone.engine.sampling import PARAMETERS
from loadstone.engine.soft_input import SoftInput
from loadstone.errors import CancelledError, LoadstoneError
from loadstone.files import whole_text
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.models.catalog.entry import ModelTask
from loadstone.models.encoder import EncoderModel, ranking, require_task
from loadstone.models.model import Model as RunningModel
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Part, soft_input
from loadstone.softprompts.reading import read_path
from loadstone.tasks import Task

_SAMPLING = (*PARAMETERS, "seed")


class Model:
    """Made by `load`. Several threads may stream from it at once."""

    def __init__(self, running: RunningModel, settings: Settings, held: ExitStack) -> None:
        self._running, self._settings, self._held = running, settings, held
        self._library = SoftPromptLibrary(settings.softprompt_dir, settings.limits)
        self._prompter = Prompter(settings, self._library)
        self._prompt_embeds: SoftInput | None = None
        held.callback(self._prompter.close)

    @property
    def name(self) -> str:
        return self._running.name

    @property
    def task(self) -> ModelTask:
        """What it does: generate, embed or rerank."""
        return self._running.load_plan.task

    def embed(
        self, texts: str | Sequence[str], *, input_type: str | None = None, dimensions: int | None = None,
        normalize: bool = True, truncate: bool = False,
    ) -> FloatArray:  # fmt: skip
        """A vector for a text, or a row for each of several. `input_type` is query, document or one of its prompts."""
        vectors = self._encoder("embed").embed(
            _texts(texts), input_type=input_type, dimensions=dimensions, normalize=normalize, truncate=truncate
        )
        return np.asarray(vectors.values[0]) if isinstance(texts, str) else vectors.values

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[tuple[int, float]]:
        """Each document's index, with its score from 0 to 1. The most relevant come first."""
        logits = self._encoder("rerank").rerank(_texts([query])[0], _texts(documents), truncate=truncate).values
        return ranking(logits)

    def apply_soft_prompt(self, soft_prompt: PathLike | None, strength: float = 1.0) -> None:
        """For the replies that follow. It is a file, a PEFT folder, or a name in the library. None takes it off."""
        if soft_prompt is None:
            self._prompt_embeds = None
            return
        require_task(self.name, self.task, "generate")
        path, runtime = Path(soft_prompt), self._running.runtime
        prompt = (
            read_path(path.stem, path, self._settings.limits) if path.exists() else self._library.get(str(soft_prompt))
        )
        self._prompt_embeds = soft_input((Part(prompt.name, strength),), {prompt.name: prompt}, self.name, runtime)

    def stream(
        self, prompt: str | Sequence[Mapping[str, str]], *, max_tokens: int | None = None, stop: Sequence[str] = (),
        **sampling: Any,
    ) -> Iterator[str]:  # fmt: skip
        """Carries on a text, or answers messages that each have a role and content. Closing the iterator cancels it."""
        if self._running.failure:
            raise self._running.failure
        require_task(self.name, self.task, "generate")
        if unknown := sorted(sampling.keys() - {*_SAMPLING}):
            raise LoadstoneError(f"There is no sampling option {unknown[0]}. There are {', '.join(_SAMPLING)}.")
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        asked = GenerationRequest(
            messages=None if isinstance(prompt, str) else [*map(_message, prompt)],
            text=prompt if isinstance(prompt, str) else "",
            soft_prompt=self._prompt_embeds,
            sampling=sampling,
            max_tokens=max_tokens,
            stop=stops,
        )
        request = self._prompter.prompt(self._running, asked).request
        self._running.check(request)
        return self._pieces(request)

    def close(self) -> None:
        """Returns when its memory is back."""
        self._running.close(CancelledError("The model has been closed. Load it again."))
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encoder(self, task: ModelTask) -> EncoderModel:
        require_task(self.name, self.task, task)
        assert isinstance(self._running, EncoderModel)
        return self._running

    def _pieces(self, request: Request) -> Iterator[str]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cancel = self._running.generate(request, events.put)
        try:
            while not isinstance(event := events.get(), End):
                if isinstance(event, Failure):
                    raise event.error
                if isinstance(event, Delta) and event.text:
                    yield event.text
        finally:
            cancel()


def load(
    model: PathLike,
    loader: str = "auto",
    *,
    data_dir: PathLike | None = None,
    softprompt_dir: PathLike | None = None,
    lora_dir: PathLike | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Model:
    """`model` is a folder, a GGUF file, or a name in the default model folder. `options` are the loader's."""
    settings, name = settings_for(model, data_dir, softprompt_dir, lora_dir, trust_remote_code)
    with ExitStack() as held:
        models, task = manager_for(settings), Task("Loading")
        held.callback(models.close)
        running = held.enter_context(models.trial(models.prepare(name, loader, options, task), task))
        return Model(running, settings, held.pop_all())


def _texts(given: str | Iterable[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(text, str) and text == whole_text(text) for text in texts):
        raise LoadstoneError("Give a text or a list of texts. Half of a surrogate pair is not text.")
    return texts


def _message(message: Any) -> Message:
    is_message = isinstance(message, Mapping) and message.get("role") in ("system", "user", "assistant")
    if not (is_message and isinstance(message.get("content"), str)):
        raise LoadstoneError('Write each message like {"role": "user", "content": "Hello"}.')
    return Message(message["role"], message["content"])
