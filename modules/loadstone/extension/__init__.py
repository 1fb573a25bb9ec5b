"""What an extension is written against. docs/extensions.md is the tutorial. The modules inside are private.

A script makes one `Extension`, and marks its functions with that object's decorators.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from loadstone.message import Message
from loadstone.people import acting

if TYPE_CHECKING:
    from loadstone.retrieval.folder_index import FolderIndex

__all__ = [
    "Extension",
    "Forbidden",
    "HttpRequest",
    "HttpResponse",
    "Logits",
    "Message",
    "ModelFiles",
    "Refusal",
    "Reply",
    "Step",
    "User",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class User:
    """Who is asking. A tool is given it in any argument of this type, which the model is not shown."""

    name: str  # empty for the key's holder, and where there is no sign-in
    is_admin: bool


def _asking() -> User:
    person = acting()
    return User(person.name, person.is_admin)


@dataclass(frozen=True)
class Reply:
    """The reply that a hook is called for."""

    model: str
    is_chat: bool  # or else free text, from the notebook or /v1/completions
    state: dict[str, Any] = field(default_factory=dict)  # this extension's own, from one of its hooks to the next
    user: User = field(default_factory=_asking)


@dataclass(frozen=True)
class Step:
    """The place in a reply at which a logits hook is called."""

    prompt: Sequence[int]
    written: Sequence[int]
    encode: Callable[[str], list[int]]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    device: str  # such as "cpu" or "cuda:0"
    dtype: Any  # a torch.dtype


@dataclass(frozen=True)
class HttpRequest:
    body: bytes
    query: Mapping[str, str]
    user: User = field(default_factory=_asking)


@dataclass(frozen=True)
class HttpResponse:
    body: bytes
    media_type: str


class Refusal(Exception):
    """Raise it from a hook, route, tool or worker to turn down bad input. The extension stays on."""


class Forbidden(Refusal):
    """A refusal because of who is asking. From a route, it is a 403."""


Logits = NDArray[np.float32]
_TextHook = Callable[[str, Reply], str]
_MessagesHook = Callable[[list[Message], Reply], list[Message]]
_LogitsHook = Callable[[Logits, Step], Logits]
_Route = Callable[[HttpRequest], object]
_Load = Callable[[ModelFiles], Any]


@dataclass(frozen=True)
class _CustomLoader:
    description: str
    load: _Load


@dataclass
class _Hooks:
    input: list[_TextHook] = field(default_factory=list)
    messages: list[_MessagesHook] = field(default_factory=list)
    prompt: list[_TextHook] = field(default_factory=list)
    logits: list[_LogitsHook] = field(default_factory=list)
    output: list[_TextHook] = field(default_factory=list)
    panels: list[Callable[[], object]] = field(default_factory=list)
    routes: dict[tuple[str, str], _Route] = field(default_factory=dict)
    tools: dict[str, Callable[..., object]] = field(default_factory=dict)
    loaders: dict[str, _CustomLoader] = field(default_factory=dict)
    workers: list[Callable[[], Callable[..., Any]]] = field(default_factory=list)
    packages: list[tuple[str, str, str]] = field(default_factory=list)
    call_worker: Callable[[int, tuple[Any, ...], dict[str, Any]], Any] | None = None  # set by the web process
    read_text: Callable[[Path], str] | None = None  # likewise
    open_index: "Callable[[Sequence[Path], Path], FolderIndex] | None" = None  # likewise, for the bundled documents
    remember: Callable[[dict[str, Any]], None] | None = None  # likewise


class Extension:
    """`settings` are the defaults. The settings file changes them, with keys such as "NAME-voice"."""

    data_dir: Path  # the extension's own folder under the data folder. It is set once the script has been imported

    def __init__(self, title: str = "", *, settings: Mapping[str, Any] | None = None) -> None:
        self.title, self.settings = title, dict(settings or {})
        self.hooks = _Hooks()  # private: Loadstone reads it

    def input(self, hook: _TextHook) -> _TextHook:
        """Changes what the model reads of a new message, or of free text."""
        self.hooks.input.append(hook)
        return hook

    def messages(self, hook: _MessagesHook) -> _MessagesHook:
        """Changes a chat's messages for one reply, before they are fitted to the context."""
        self.hooks.messages.append(hook)
        return hook

    def prompt(self, hook: _TextHook) -> _TextHook:
        """Changes the finished prompt, just before it is tokenized."""
        self.hooks.prompt.append(hook)
        return hook

    def logits(self, hook: _LogitsHook) -> _LogitsHook:
        """Changes each token's scores before sampling. It runs in the model's process."""
        self.hooks.logits.append(hook)
        return hook

    def output(self, hook: _TextHook) -> _TextHook:
        """Changes the whole reply, once, when it ends. An API stream is held until then."""
        self.hooks.output.append(hook)
        return hook

    def panel(self, build: Callable[[], object]) -> Callable[[], object]:
        """Builds Gradio components among the chat's settings."""
        self.hooks.panels.append(build)
        return build

    def route(self, method: Literal["GET", "POST"], path: str) -> Callable[[_Route], _Route]:
        """Answers at /extensions/NAME/PATH, with an `HttpResponse` or with anything that JSON can hold."""

        def add(handler: _Route) -> _Route:
            self.hooks.routes[method.upper(), path.strip("/")] = handler
            return handler

        return add

    def tool(self, function: _Function) -> _Function:
        """Offers a function to the model, which is shown its name, docstring and typed arguments."""
        self.hooks.tools[function.__name__] = function
        return function

    def loader(self, name: str, description: str) -> Callable[[_Load], _Load]:
        """Adds a loader. It runs in the model's process, and returns a transformers causal language model."""

        def add(load: _Load) -> _Load:
            self.hooks.loaders[name.strip().lower()] = _CustomLoader(description, load)
            return load

        return add

    def worker(self, start: Callable[[], Callable[_P, _R]]) -> Callable[_P, _R]:
        """`start` runs once, in a process of its own, and returns a function. Calling the result calls that there."""
        number = len(self.hooks.workers)
        self.hooks.workers.append(start)

        def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
            if self.hooks.call_worker is None:
                raise RuntimeError("A worker can be called only from a hook, route or tool of the web process.")
            result: _R = self.hooks.call_worker(number, arguments, options)
            return result

        return call

    def read_text(self, path: Path) -> str:
        """Of a text, code, PDF or .docx file, as an attachment is read. Raises a `Refusal` for any other."""
        if self.hooks.read_text is None:
            raise RuntimeError("A document can be read only from a hook, route or tool of the web process.")
        return self.hooks.read_text(path)

    def remember(self, **settings: Any) -> None:
        """Changes settings for everyone, and keeps them over a restart. Their values must fit in JSON."""
        if self.hooks.remember is None:
            raise RuntimeError("A setting can be changed only from a hook, route, tool or panel of the web process.")
        if unknown := settings.keys() - self.settings.keys():
            raise KeyError(f"there is no setting named {min(unknown)}. Give it a default in Extension(settings=...)")
        self.hooks.remember(settings)

    def requires(self, package: str, version: str, *, module: str) -> None:
        """Installs a package in the background once the extension is enabled. Its workers wait for it."""
        self.hooks.packages.append((package, version, module))
