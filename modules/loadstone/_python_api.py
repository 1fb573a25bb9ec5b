"""`loadstone.load`: one model in a worker process, with no server and no stored chats."""

import os
import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.request import Request
from loadstone.engine.runtime import FloatArray
from loadstone.engine.sampling import PARAMETERS
from loadstone.errors import CancelledError, LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.install.installer import Installer, managed_records
from loadstone.message import Message
from loadstone.models.catalog.scan import Catalog
from loadstone.models.manager import ModelManager
from loadstone.models.model import Model as RunningModel
from loadstone.settings import Settings, home_folder
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Part, mixed_embeds
from loadstone.softprompts.reading import read_path
from loadstone.tasks import Task

_SAMPLING = (*PARAMETERS, "seed")


class Model:
    """Made by `load`. Several threads may stream from it at once."""

    def __init__(self, running: RunningModel, settings: Settings, held: ExitStack) -> None:
        self._running, self._settings, self._held = running, settings, held
        self._library = SoftPromptLibrary(settings.softprompt_dir, settings.limits)
        self._prompter = Prompter(settings, self._library)
        self._prompt_embeds: FloatArray | None = None
        held.callback(self._prompter.close)

    @property
    def name(self) -> str:
        return self._running.name

    def apply_soft_prompt(self, soft_prompt: str | os.PathLike[str] | None, strength: float = 1.0) -> None:
        """For the replies that follow. It is a file, a PEFT folder, or a name in the library. None takes it off."""
        if soft_prompt is None:
            self._prompt_embeds = None
            return
        path, runtime = Path(soft_prompt), self._running.runtime
        prompt = (
            read_path(path.stem, path, self._settings.limits) if path.exists() else self._library.get(str(soft_prompt))
        )
        prompt.check_fits(self.name, runtime.hidden_size)
        self._prompt_embeds = mixed_embeds(
            (Part(prompt.name, strength),), {prompt.name: prompt}, self.name, runtime.context_length
        )

    def stream(
        self, prompt: str | Sequence[Mapping[str, str]], *, max_tokens: int | None = None, stop: Sequence[str] = (),
        **sampling: Any,
    ) -> Iterator[str]:  # fmt: skip
        """Carries on a text, or answers messages that each have a role and content. Closing the iterator cancels it."""
        if self._running.failure:
            raise self._running.failure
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
    model: str | os.PathLike[str], loader: str = "auto", *, data_dir: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False, **options: Any,
) -> Model:  # fmt: skip
    """`model` is a folder, a GGUF file, or a name in the default model folder. `options` are the loader's."""
    home, path = home_folder(), Path(model).expanduser().absolute()
    folder, name = (path.parent, path.name) if path.exists() else (home / "models", str(model))
    data = Path(data_dir).absolute() if data_dir else home / "data"
    settings = Settings(
        (folder,), home / "softprompts", home / "extensions", data, home / "loras", trust_remote_code=trust_remote_code,
        spare_worker=False,
    )  # fmt: skip
    with ExitStack() as held:
        models, task = (
            ModelManager(
                settings,
                Catalog(settings.model_dirs, trusts_code=settings.trust_remote_code),
                Installer(managed_records()),
            ),
            Task("Loading"),
        )
        held.callback(models.close)
        running = held.enter_context(models.trial(models.prepare(name, loader, options, task), task))
        return Model(running, settings, held.pop_all())


def _message(message: Any) -> Message:
    is_message = isinstance(message, Mapping) and message.get("role") in ("system", "user", "assistant")
    if not (is_message and isinstance(message.get("content"), str)):
        raise LoadstoneError('Write each message like {"role": "user", "content": "Hello"}.')
    return Message(message["role"], message["content"])
