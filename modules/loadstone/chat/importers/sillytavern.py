"""SillyTavern's chats: a line of details, which old group chats lack, and then a message on each line."""

import re
import unicodedata
from contextlib import suppress
from datetime import datetime
from pathlib import PurePath

from loadstone.chat.importers.reading import Reading, fingerprint
from loadstone.chat.importers.turns import Json, Turn, is_on, listed, mapping, mappings, moment, place, text, threaded

_DATE_FORMATS = ("%B%d,%Y%I:%M%p", "%Y-%m-%d@%Hh%Mm%Ss%fms", "%Y-%m-%d@%Hh%Mm%Ss")  # with the spaces taken out
_NAMED_BY_DATE = re.compile(r"( - )?\d{4}-\d\d?-\d\d? ?@[\dhms ]*")
_SPOKEN = ("", "narrator", "comment", "assistant_message")  # its other kinds of message are help pages


def is_sillytavern(first: Json) -> bool:
    return "mes" in first or "chat_metadata" in first or {"user_name", "character_name"} <= first.keys()


def from_sillytavern(lines: list[Json], reading: Reading) -> Json:
    header = {} if "mes" in lines[0] else lines[0]
    facts, said = mapping(header.get("chat_metadata")), lines[bool(header) :]
    names = [text(line.get("name")).strip() for line in said if _is_character(line)]
    speakers = [*{unicodedata.normalize("NFKC", name).casefold(): name for name in names}.values()]
    title = _NAMED_BY_DATE.sub("", stem := PurePath(reading.file_name).stem).strip()
    reading.title = title or ", ".join(speakers)
    rows, calls = list[tuple[list[Turn], int]](), list[Json]()
    for line in said:
        extra = mapping(line.get("extra"))
        if "mes" not in line:
            reading.leave_out("lines that hold no message")
        elif extra.get("tool_invocations"):
            calls += mappings(extra["tool_invocations"])
        elif not (is_on(line.get("is_system")) and text(extra.get("type")) not in _SPOKEN):
            if is_on(line.get("is_system")):
                reading.leave_out("the hiding of messages, which the model now reads too")
            is_reply = not is_on(line.get("is_user"))
            prefix = f"{text(line.get('name'))}: " if len(speakers) > 1 and is_reply else ""
            rows.append(_swipes(line, prefix, calls if is_reply else [], reading))
            calls = [] if is_reply else calls
    if calls:
        reading.leave_out("tool calls that no reply follows")
    if facts.get("world_info"):
        reading.leave_out("the chat's own lorebook")
    opening = said[0] if said else {}
    began = (mappings(opening.get("swipe_info")) or [opening])[0].get("send_date")
    # A branch begins as the chat that it was taken from does.
    identity = [opening.get("name"), began, listed(opening.get("swipes"))[:1] or [opening.get("mes")]]
    source = began and f"sillytavern:{fingerprint([*identity, stem if facts.get('main_chat') else ''])}"
    settings = {
        "character": reading.character(speakers[0]) if len(speakers) == 1 else "",
        "system_prompt": text(facts.get("note_prompt")),
    }
    created = _moment(header.get("create_date"))
    return threaded(rows) | {"source": source or "", "title": reading.title, "created": created, "settings": settings}


def _is_character(line: Json) -> bool:
    is_narrator = mapping(line.get("extra")).get("type") in ("narrator", "comment")
    return "mes" in line and not (is_on(line.get("is_user")) or is_on(line.get("is_system")) or is_narrator)


def _swipes(line: Json, prefix: str, calls: list[Json], reading: Reading) -> tuple[list[Turn], int]:
    swipes, infos = listed(line.get("swipes")) or [""], listed(line.get("swipe_info"))
    chosen, versions = place(line.get("swipe_id", 0), len(swipes)), []
    for at, swipe in enumerate(swipes):
        # An edit changes the line's own text, and not always its swipe.
        info = line if at == chosen else mapping(infos[at] if at < len(infos) else None) | {"mes": swipe}
        extra = mapping(info.get("extra"))
        turn = Turn("user" if is_on(line.get("is_user")) else "assistant", _moment(info.get("send_date")))
        turn.model = text(extra.get("model"))
        turn.think(text(extra.get("reasoning")))
        for call in calls:
            turn.call(text(call.get("name")), call.get("parameters"), text(call.get("result")))
        turn.say(prefix + text(info["mes"]))
        turn.files = _files(extra, reading)
        versions.append(turn)
    return versions, chosen


def _files(extra: Json, reading: Reading) -> list[Json]:
    media = [text(one.get("url")) for one in mappings(extra.get("media"))] or [text(extra.get("image"))]
    files = [reading.file("Picture" if url.startswith("data:") else PurePath(url).name, url) for url in media if url]
    for one in mappings(extra.get("files")) or mappings([extra.get("file")]):
        name, content = text(one.get("name")) or "File", text(one.get("text"))
        files.append({"name": name, "text": content} if content else reading.file(name, text(one.get("url"))))
    return files


def _moment(value: object) -> float | None:
    """It has written dates in five ways. Those with no zone are taken for this machine's time."""
    written = text(value)[:60]
    with suppress(ValueError, OverflowError, OSError):
        return moment(value) or moment(datetime.fromisoformat(written).timestamp())
    for form in _DATE_FORMATS:
        with suppress(ValueError, OverflowError, OSError):
            return moment(datetime.strptime("".join(written.split()), form).timestamp())
    return None
