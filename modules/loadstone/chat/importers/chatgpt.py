"""ChatGPT's export. A chat is a tree of nodes, of which one reply may take many: thoughts, calls, results and text."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from loadstone.chat.importers.chatgpt_citations import with_links
from loadstone.chat.importers.reading import Reading
from loadstone.chat.importers.turns import Json, Turn, is_on, listed, mapping, mappings, moment, text

_INSTRUCTIONS = "user_editable_context"
_UNSHOWN = ("reasoning_recap", "model_editable_context", _INSTRUCTIONS)


@dataclass(frozen=True)
class _Piece:
    """A node of a reply, linked to those before it. Branches share their start."""

    key: str
    message: Json
    before: "_Piece | None"

    def all(self) -> list[Json]:
        messages, piece = [self.message], self
        while piece.before:
            messages.append((piece := piece.before).message)
        return messages[::-1]


def is_chatgpt(value: Json) -> bool:
    return isinstance(value.get("mapping"), dict)


def from_chatgpt(chat: Json, reading: Reading) -> Json:
    nodes = {key: mapping(node) for key, node in chat["mapping"].items()}
    children, messages, head, system = _children(nodes), list[Json](), None, list[str]()
    replies: dict[str, int] = {}  # by their last nodes

    def add(turn: Turn, key: str, parent: int | None) -> int:
        messages.append(turn.filed(len(messages), parent) | {"source": key})
        return len(messages) - 1

    def end_reply(last: _Piece | None, parent: int | None) -> int | None:
        if last and last.key not in replies:
            replies[last.key] = add(_reply(last.all(), reading), last.key, parent)
        return replies[last.key] if last else parent

    waiting: list[tuple[str, int | None, _Piece | None]] = [(key, None, None) for key in reversed(children[""])]
    reached = 0
    while waiting:
        key, parent, piece = waiting.pop()
        message, reached = mapping(nodes[key].get("message")), reached + 1
        role, content = mapping(message.get("author")).get("role"), mapping(message.get("content"))
        system += _instructions(message)
        if role == "user" and not _is_unshown(message):
            turn = Turn("user", moment(message.get("create_time")))
            _add_parts(turn, message, reading)
            if not turn.is_empty:
                parent, piece = add(turn, key, end_reply(piece, parent)), None
        elif role in ("assistant", "tool") and not _is_unshown(message) and _has_any(content):
            piece = _Piece(key, message, piece)
        if not children[key] or key == chat.get("current_node"):
            last = end_reply(piece, parent)
            head = last if key == chat.get("current_node") else head
        waiting += [(child, parent, piece) for child in reversed(children[key])]
    if reached < len(nodes):
        reading.leave_out("messages that do not join up with the rest")
    if chat.get("gizmo_id"):
        reading.leave_out("projects and custom GPTs, with their instructions")
    key = text(chat.get("conversation_id") or chat.get("id"))
    return {
        "source": key and f"chatgpt:{key}", "title": text(chat.get("title")), "head_id": head, "messages": messages,
        "created": moment(chat.get("create_time")), "updated": moment(chat.get("update_time")),
        "pinned": is_on(chat.get("is_starred")) or bool(chat.get("pinned_time")),
        "settings": {"system_prompt": "\n\n".join(dict.fromkeys(system))},
    }  # fmt: skip


def _children(nodes: dict[str, Json]) -> dict[str, list[str]]:
    """Oldest first, and the roots under "". Newer exports have no lists of children, so the parents are what counts."""
    children = defaultdict[str, list[str]](list)
    for key in sorted(nodes, key=lambda key: moment(mapping(nodes[key].get("message")).get("create_time")) or 0):
        if key:
            children[parent if (parent := text(nodes[key].get("parent"))) in nodes else ""].append(key)
    return children


def _is_unshown(message: Json) -> bool:
    hidden = is_on(mapping(message.get("metadata")).get("is_visually_hidden_from_conversation"))
    is_result = mapping(message.get("author")).get("role") == "tool"
    return (hidden and not is_result) or mapping(message.get("content")).get("content_type") in _UNSHOWN


def _has_any(content: Json) -> bool:
    return any(listed(content.get("parts"))) or ("parts" not in content and bool(content))


def _instructions(message: Json) -> Iterator[str]:
    """The custom instructions that the chat was held under."""
    content, given = mapping(message.get("content")), mapping(message.get("metadata")).get("user_context_message_data")
    if given := mapping(given):
        texts = [given.get("about_user_message"), given.get("about_model_message")]
    elif content.get("content_type") == _INSTRUCTIONS:
        texts = [content.get("user_profile"), content.get("user_instructions")]
    else:
        texts = listed(content.get("parts")) if mapping(message.get("author")).get("role") == "system" else []
    return filter(None, (text(one).strip() for one in texts))


def _reply(messages: list[Json], reading: Reading) -> Turn:
    turn, call = Turn("assistant", moment(messages[0].get("create_time"))), None
    for message in messages:
        author, content = mapping(message.get("author")), mapping(message.get("content"))
        turn.model = text(mapping(message.get("metadata")).get("model_slug")) or turn.model
        if author.get("role") == "tool":
            result = Turn("assistant")
            _add_parts(result, message, reading)
            turn.files += result.files
            if said := result.filed(0, None)["content"]:
                call = call or turn.call(text(author.get("name")), "")
                call["result"] = f"{call['result']}\n\n{said}".lstrip("\n")
        elif content.get("content_type") == "thoughts":
            for thought in mappings(content.get("thoughts")):
                turn.think(text(thought.get("content") or thought.get("summary")))
        elif (tool := text(message.get("recipient"))) not in ("", "all"):
            call = turn.call(tool, text(content.get("text")) or "".join(map(text, listed(content.get("parts")))))
        else:
            call = None
            _add_parts(turn, message, reading)
    return turn


def _add_parts(turn: Turn, message: Json, reading: Reading) -> None:
    content, facts = mapping(message.get("content")), mapping(message.get("metadata"))
    files = {text(one.get("id")): text(one.get("name")) for one in mappings(facts.get("attachments"))}
    is_answer = mapping(message.get("author")).get("role") == "assistant"
    body = content.get("parts", content.get("text") or content.get("result"))
    if not ({"parts", "text", "result"} & content.keys()):
        reading.leave_out(f"content of the kind {text(content.get('content_type'))[:40] or 'unknown'}")
    for part in body if isinstance(body, list) else [body]:
        kind, pointer = text(mapping(part).get("content_type")), text(mapping(part).get("asset_pointer"))
        if not isinstance(part, dict):
            turn.say(with_links(text(part), facts, reading) if is_answer else text(part))
        elif kind == "image_asset_pointer":
            turn.files.append(reading.file(files.pop(pointer.rpartition("/")[2], "") or "Picture", pointer))
        elif "text" in part:  # what was said aloud
            turn.say(text(part["text"]))
        else:
            reading.leave_out("sound and video" if "audio" in kind else f"content of the kind {kind[:40] or 'unknown'}")
    turn.files += [reading.file(name or "File", file_id) for file_id, name in files.items()]
    for output in mappings(mapping(facts.get("aggregate_result")).get("messages")):
        if output.get("image_url"):  # a chart that its Python drew
            turn.files.append(reading.file("Picture", text(output["image_url"])))
