"""Gives a reply its project's documents: whole while they are short, and else the passages nearest to the message."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from loadstone.chat.reply import Leaser, Reply
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.project_documents import Document
from loadstone.chat.store.records import Attachment, ChatSettings, StoredMessage
from loadstone.generation.prompts import count_tokens
from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.models.manager import ModelManager
from loadstone.models.model import Model
from loadstone.models.residency import Lease
from loadstone.retrieval.embedder import Embedder, taking
from loadstone.retrieval.fitting import fit_passages, room_beside
from loadstone.retrieval.passages import Embedded, Passage, nearest
from loadstone.retrieval.quoting import quoted
from loadstone.tasks import Task

Asker = Callable[[Model], GenerationRequest]

_MOST_WHOLE = 4096  # tokens. A CPU would take too long over more, however large the context
_MOST_BYTES_IN_A_TOKEN = 16  # so that documents which are plainly too long are not even read
_PASSAGES, _LEAST_SIMILARITY = 5, 0.2


class ProjectSearch:
    """One person's. A document is embedded when it is first searched, and its vectors are stored beside it."""

    def __init__(self, store: ChatStore, manager: ModelManager, embedder: Embedder) -> None:
        self._store, self._manager, self._embedder = store, manager, embedder
        self._embedding = threading.Lock()  # so that two replies do not embed the same document

    def around(self, lease: Leaser, ask: Asker, chat_id: str, asked: int | None, reply: Reply) -> tuple[Leaser, Asker]:
        """A reply's two first steps, with the documents in them. Nothing is read yet, so the reply gets any error."""
        amend: Callable[[GenerationRequest, Model], GenerationRequest] | None = None

        def lease_with_documents(cancelled: threading.Event) -> Lease:
            nonlocal amend
            if amend is None:  # a reply leases again after it has waited for a tool
                amend = self._prepare(lease, chat_id, asked, reply, cancelled)
            return lease(cancelled)

        def ask_with_documents(model: Model) -> GenerationRequest:
            assert amend is not None
            return amend(ask(model), model)

        return lease_with_documents, ask_with_documents

    def with_short_documents(
        self, request: GenerationRequest, model: Model, project_id: str | None, settings: ChatSettings,
        last: StoredMessage,
    ) -> GenerationRequest:  # fmt: skip
        """Longer ones are not searched."""
        documents = self._store.documents.listed(project_id) if project_id else []
        whole = self._whole(documents, model, settings, [last]) if documents else ""
        return _with_whole(whole, request, model) if whole else request

    def _prepare(
        self, lease: Leaser, chat_id: str, asked: int | None, reply: Reply, cancelled: threading.Event
    ) -> Callable[[GenerationRequest, Model], GenerationRequest]:
        chat = self._store.find(chat_id)
        if not (chat and chat.project_id and (documents := self._store.documents.listed(chat.project_id))):
            return lambda request, _: request
        with self._store.tree(chat_id) as tree:
            questions = [one for one in tree.path(asked) if one.role == "user"]
        with lease(cancelled) as model:
            if whole := self._whole(documents, model, chat.settings, questions[-1:]):
                return partial(_with_whole, whole)
        # With no lease held, as the embedding model may need the memory.
        stage, reply.stage = reply.stage, "Searching the project's documents"
        task = Task(reply.stage)
        task.cancelled = cancelled
        found = self._search(chat.project_id, [one.own_words.strip() or one.for_model for one in questions[-2:]], task)
        reply.stage = stage
        return partial(_with_passages, found, reply)

    def _whole(
        self, documents: Sequence[Document], model: Model, settings: ChatSettings, last: Sequence[StoredMessage]
    ) -> str:
        """Empty if they are too long for that."""
        kept = [settings.system_prompt, *(one.for_model for one in last)]
        most = min(_MOST_WHOLE, model.runtime.context_length // 2, room_beside(model, kept, settings.max_tokens))
        if sum(one.size for one in documents) > most * _MOST_BYTES_IN_A_TOKEN:
            return ""
        text = "\n\n".join(Attachment(*self._store.documents.read(one.id)).for_model for one in documents)
        return text if count_tokens(model, text) <= most else ""

    def _search(self, project_id: str, questions: Sequence[str], task: Task) -> list[Passage]:
        """A message such as "And why?" is near to nothing, so it is tried again with the one before it."""
        stored = self._store.documents
        embedded = [(one.name, Embedded(*stored.passages(one.id))) for one in self._embedded(project_id, task)]
        for text in filter(str.strip, dict.fromkeys([*questions[-1:], "\n".join(questions)])):
            query = self._embedder.embed_query(text, task)
            if found := nearest(query, embedded, most=_PASSAGES, least_similarity=_LEAST_SIMILARITY):
                return found
        return []

    def _embedded(self, project_id: str, waiting: Task) -> list[Document]:
        """The project's documents, once each has the vectors of the present model."""
        stored = self._store.documents
        with taking(self._embedding, waiting):
            documents, name = stored.listed(project_id), self._embedder.name
            if all(one.embedder == name for one in documents):
                return documents
            self._embedder.provide(waiting)
            name = self._embedder.name
            due = [one for one in documents if one.embedder != name]
            with self._manager.aside("Reading a project's documents", waiting.cancelled) as task:
                for number, document in enumerate(due, 1):
                    task.report(f"File {number:,} of {len(due):,}")  # no names, as administrators see it
                    passages, vectors = self._embedder.embed_document(stored.read(document.id)[1], task)
                    stored.save_passages(document.id, name, passages, vectors)
            return documents


def _with_whole(documents: str, request: GenerationRequest, _: Model) -> GenerationRequest:
    """In the system text, which stays the same from turn to turn, and so in the prefix cache."""
    messages = list(request.messages or ())
    own = [messages.pop(0).content] if messages and messages[0].role == "system" else []
    return replace(request, messages=[Message("system", "\n\n".join([documents, *own])), *messages])


def _with_passages(
    found: Sequence[Passage], reply: Reply, request: GenerationRequest, model: Model
) -> GenerationRequest:
    messages = list(request.messages or ())
    if not messages or messages[-1].role != "user":
        return request
    if fitted := fit_passages(found, model, messages, request.max_tokens):
        messages[-1] = messages[-1].with_content(quoted(fitted, messages[-1].content))
    reply.details = reply.details | {"passages": [{"file": one.file, "text": one.text} for one in fitted]}
    return replace(request, messages=messages)
