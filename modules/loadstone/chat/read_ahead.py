"""Has the model read a chat, and the message that is being written, before that message is sent."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from loadstone.chat.context import chat_request
from loadstone.chat.conversations import Conversations, loaded_model
from loadstone.chat.project_search import ProjectSearch
from loadstone.chat.store.allowed_tools import AllowedTools
from loadstone.chat.store.records import Attachment, ChatSettings, StoredMessage
from loadstone.chat.tools import ChatTools
from loadstone.engine.prefix_cache import shared_length
from loadstone.engine.request import Request, Segment
from loadstone.errors import LoadstoneError
from loadstone.extension.host import Extensions
from loadstone.generation.pipeline import all_tools
from loadstone.generation.prompts import Prompter
from loadstone.generation.stopping import Stop
from loadstone.mcp_client.servers import McpServers
from loadstone.models.model import Model
from loadstone.models.selection import ModelSelection

_FEWEST_TOKENS = 48  # fewer are read as soon with the message itself


class ReadAhead:
    """One person's. It loads no model, starts no tool server and runs no hook, and what goes wrong is left for Send."""

    def __init__(
        self, chats: Conversations, models: ModelSelection, prompter: Prompter, extensions: Extensions,
        servers: McpServers, search: ProjectSearch,
    ) -> None:  # fmt: skip
        self._chats, self._models, self._prompter = chats, models, prompter
        self._extensions, self._servers, self._search = extensions, servers, search
        self._cancel: Callable[[], None] = lambda: None
        self._lock = threading.Lock()

    def start(
        self, chat_id: str | None, project_id: str | None, settings: ChatSettings, text: str,
        files: Sequence[Attachment],
    ) -> int:  # fmt: skip
        """In the place of the last one. Returns how many tokens the model is to have read, or 0."""
        with self._lock, suppress(LoadstoneError):
            model, request = loaded_model(self._models, settings), None
            is_ready = model and not model.failure and model.capabilities.tokenizer
            if model and is_ready and not (chat_id and self._chats.reply_in(chat_id)):
                request = self._request(model, chat_id, project_id, settings, text, files)
            self._cancel()
            if model and request and request.length >= _FEWEST_TOKENS:
                self._cancel = model.generate(request, lambda _: None)
                return request.length
        return 0

    def _request(
        self, model: Model, chat_id: str | None, project_id: str | None, settings: ChatSettings, text: str,
        files: Sequence[Attachment],
    ) -> Request | None:  # fmt: skip
        store, chain = self._chats.store, self._extensions.chain(model, is_chat=True)
        tools = ChatTools(self._servers, settings.tools, AllowedTools(store.database))
        if chain.changes_earlier_turns or not tools.are_running:
            return None
        tools.gather(Stop(), lambda _: None)
        past, character = store.thread(chat_id) if chat_id else [], self._chats.character(settings.character)
        if chain.changes_input:
            text, files = "", ()
        words = text[: max(0, text.rfind(" "))]  # the last may be unfinished

        def prompt_if_it_ends(ending: str) -> Request:
            details = {"attachments": [asdict(one) for one in files]}
            draft = StoredMessage(0, chat_id or "", None, "user", f"{words} {ending}".lstrip(), "done", details)
            request = chat_request(model, settings, character, [*past, draft], picture=store.pictures.get)
            request = self._search.with_short_documents(request, model, project_id, settings, draft)
            request = replace(request, tools=all_tools(chain, request, tools.offered)[0], beginning="")
            return self._prompter.prompt(model, request).request

        first, second = prompt_if_it_ends("a"), prompt_if_it_ends("b")
        folder = self._chats.cache_folder(chat_id) if chat_id else None
        return Request(
            _shared_start(first.prompt, second.prompt), max_tokens=0, boundaries=first.boundaries, cache_folder=folder,
            is_ahead=True, control_vector=first.control_vector,
        )  # fmt: skip


def _shared_start(first: Sequence[Segment], second: Sequence[Segment]) -> tuple[Segment, ...]:
    """Whatever a template puts behind the message is left out, so that the next prompt carries on from this one."""
    for number, (one, other) in enumerate(zip(first, second, strict=False)):
        if isinstance(one, tuple) and isinstance(other, tuple) and one != other:
            return (*first[:number], one[: shared_length(one, other)])
    return ()
