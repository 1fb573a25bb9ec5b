"""A chat's prompt, commands and replies in a terminal. Replies go to stdout, and all else to stderr."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from loadstone.chat.attachments import attach, warning
from loadstone.chat.store.records import Attachment, StoredMessage
from loadstone.chat.tools import Answer
from loadstone.cli.common import follow, harmless
from loadstone.errors import LoadstoneError
from loadstone.files import read_bytes
from loadstone.generation.tool_use import ToolUse
from loadstone.shared import SharedState

_LOOK_SECONDS = 0.03
_BLOCK = '"""'
_LISTED = 20


class Terminal:
    def __init__(self, shared: SharedState, changes: dict[str, Any], *, resume: bool) -> None:
        self._shared, self._chats, self._changes = shared, shared.chats, changes
        self._chat_id = next((chat.id for chat in self._chats.store.recent(1)), "") if resume else ""
        self._attached: dict[str, Attachment] = {}  # by their ids as a draft's files
        self._commands: dict[str, tuple[Callable[[str], object], str]] = {
            "/new": (self._start_again, "start a new chat"),
            "/again": (lambda _: self._redo(self._chats.regenerate), "write the last reply again"),
            "/continue": (lambda _: self._redo(self._chats.carry_on), "carry the last reply on"),
            "/model": (self._model, "list the models, or with a NAME, switch to it"),
            "/system": (lambda text: changes.update(system_prompt=text), "set the system prompt to TEXT"),
            "/preset": (self._preset, "sample as the preset NAME says, or with none, as the model does"),
            "/soft-prompt": (self._soft_prompt, "apply the soft prompt NAME, or none"),
            "/attach": (self.attach, "attach FILE to the next message"),
            "/detach": (lambda _: self._attached.clear(), "take out what has been attached"),
            "/chats": (self._open, "list the latest chats, or with a NUMBER, open one"),
            "/help": (self._help, "show this list"),
        }
        if not self._chat_id:
            self._new()

    def converse(self) -> None:
        with suppress(ImportError):  # Windows has line editing of its own
            import readline  # noqa: F401
        model = self._shared.models.current
        _tell(f"Chatting with {model and model.name}. /help lists the commands, and Ctrl+D ends.")
        self._recall()
        while True:
            try:
                if (text := _read()).strip().lower() in ("/quit", "/exit", "/bye"):
                    return
                self._take(text)
            except EOFError:
                _tell("")
                return
            except KeyboardInterrupt:
                _tell("\nCtrl+D ends the chat.")
            except LoadstoneError as error:
                _tell(f"Error: {error}")

    def attach(self, name: str) -> None:
        path, shared = Path(name.strip("'\"")).expanduser(), self._shared
        model = shared.models.current
        file_id, file, remark = attach(self._chats.store, path.name, read_bytes(path), shared.settings.limits, model)
        self._attached[file_id] = file
        cost = f": {file.tokens:,} tokens" if file.tokens else ""
        _tell(" ".join(filter(None, [f"Attached {file.name}{cost}.", remark, warning(file, model)])))

    def _take(self, text: str) -> None:
        if match := re.fullmatch(r"(/[\w-]+)(?:\s+(.*))?", text.strip(), re.DOTALL):
            if match[1].lower() not in self._commands:
                raise LoadstoneError(f"There is no command {match[1]}. /help lists them.")
            self._commands[match[1].lower()][0](match[2] or "")
        elif text.strip():
            self.send(text)

    def send(self, text: str) -> None:
        self._chat_id = self._chats.send(self._chat_id or None, text, self._changes, [*self._attached.values()])
        self._chats.store.draft_files.remove(self._attached)
        self._attached = {}
        self._print_reply()

    def _redo(self, action: Callable[[str, dict[str, Any]], None]) -> None:
        if not self._chat_id:
            raise LoadstoneError("There is no reply yet. Send a message first.")
        action(self._chat_id, self._changes)
        self._print_reply()

    def _print_reply(self) -> None:
        reply, printed = self._chats.reply_in(self._chat_id), ""
        held = self._shared.extensions.changes_output  # what has been printed cannot be replaced
        while reply and not reply.ended.is_set():
            try:
                if not reply.ended.wait(_LOOK_SECONDS) and not held and (text := reply.text) != printed:
                    new, printed = text[len(printed) :], text
                    print(harmless(new), end="", flush=True)
                elif reply.tools and (uses := reply.tool_uses) and reply.tools.is_asking(len(uses) - 1):
                    reply.tools.answer(len(uses) - 1, _approval(uses[-1]))
            except KeyboardInterrupt:
                reply.stop()
        message = self._chats.as_it_stands(self._chats.store.thread(self._chat_id, 1)[0])
        print(harmless(message.content.removeprefix(printed)), flush=True)
        _report(message)

    def _recall(self) -> None:
        for message in self._chats.store.thread(self._chat_id, 4) if self._chat_id else ():
            _tell(f"{'>>> ' * (message.role == 'user')}{message.content}\n")

    def _start_again(self, _: str) -> None:
        self._new()
        self._recall()

    def _new(self) -> None:
        character = self._changes.get("character")
        self._chat_id = self._chats.greet(character, self._changes) if character else ""

    def _model(self, name: str) -> None:
        if name:
            task = self._shared.load_in_background(name)
            try:
                follow(task)
            finally:
                task.cancel()  # for Ctrl+C
        current = self._shared.models.current
        for one in [entry.name for entry in self._shared.catalog.scan() if not (entry.problem or name)]:
            _tell(f"  {one}")
        _tell(f"In use: {current.name if current else 'none'}.")

    def _preset(self, name: str) -> None:
        presets = self._shared.presets
        self._changes["sampling"] = presets.get(presets.require(name)).sampling if name else {}

    def _soft_prompt(self, name: str) -> None:
        self._changes["soft_prompt"] = name and self._shared.soft_prompts.get(name).name

    def _open(self, number: str) -> None:
        chats = {str(at): chat for at, chat in enumerate(self._chats.store.recent(_LISTED), 1)}
        if number in chats:
            self._chat_id = chats[number].id
            self._changes.clear()  # it has settings of its own
            self._recall()
        else:
            _tell("\n".join(f"{at:>3}  {chat.title}" for at, chat in chats.items()) or "There are no chats yet.")

    def _help(self, _: str) -> None:
        lines = [*((name, about) for name, (_, about) in self._commands.items()), ("/quit", "end")]
        lines += [(_BLOCK, "begin and end a message of several lines"), ("Ctrl+C", "stop a reply")]
        _tell("\n".join(f"{name:<14}{about}" for name, about in lines))


def _read() -> str:
    text = input(">>> ")
    if not text.startswith(_BLOCK):
        return text
    text = text.removeprefix(_BLOCK)
    while not text.rstrip().endswith(_BLOCK):
        text += "\n" + input("... ")
    return text.rstrip().removesuffix(_BLOCK).strip("\n")


def _approval(use: ToolUse) -> Answer:
    _tell(f"\nThe model wants to call {use.tool} of {use.server}, with {use.arguments}")
    if not sys.stdin.isatty():  # what is piped in is the next message
        _tell("It is refused, as there is nobody to ask.")
        return "no"
    _tell("Allow it? y: once, a: always for this tool, n: no")
    answers: dict[str, Answer] = {"y": "once", "yes": "once", "a": "always", "always": "always"}
    return answers.get(sys.stdin.readline().strip().lower(), "no")


def _report(message: StoredMessage) -> None:
    facts = message.details
    for call in facts.get("tool_calls", ()):
        if call.get("status") not in ("waiting", "refused"):
            _tell(f"Called {call['name'] or 'a tool'} with {call['arguments']}")
    for note in (*facts.get("notes", ()), *filter(None, [facts.get("unsaved")])):
        _tell(note)
    if facts.get("dropped"):
        _tell(f"The chat is longer than the context, so the model did not see its first {facts['dropped']} messages.")
    if facts.get("reason") == "length":
        _tell("The reply has reached its length limit.")
    if "error" in facts:
        raise LoadstoneError(facts["error"])
    if sys.stdin.isatty() and facts.get("tokens_per_second"):
        _tell(f"[{facts['reply_tokens']} tokens, {facts['tokens_per_second']:.1f} tokens/s]\n")


def _tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)
