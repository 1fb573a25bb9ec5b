"""What a reader needs as it reads one chat: the files that the chat names, and a place to say what it leaves out."""

import base64
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from loadstone.chat.attachments import is_picture, read_attachment
from loadstone.chat.importers.sources import Sources
from loadstone.chat.importers.turns import Json
from loadstone.errors import BadFileError, TooLargeError
from loadstone.message import Image
from loadstone.pictures import read_picture
from loadstone.settings import Limits


@dataclass(frozen=True)
class Surroundings:
    """What is the same for all chats of an import."""

    sources: Sources
    limits: Limits
    is_stored: Callable[[Image], bool]
    character_named: Callable[[str], str | None]  # gives its id


@dataclass
class Reading:
    around: Surroundings
    file_name: str
    notes: list[str]  # on the whole file
    title: str = ""
    pictures: dict[str, Image] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    size: int = 0  # of the pictures and the files' texts

    def leave_out(self, what: str) -> None:
        self.left_out.append(what)

    def character(self, name: str) -> str:
        if (key := self.around.character_named(name)) is None:
            self.leave_out("characters whose cards have not been imported")
        return key or ""

    def file(self, name: str, where: str) -> Json:
        """An attachment, from a data URL or from a file of the import. One that cannot be had keeps only its name."""
        limits, missing = self.around.limits, {"name": name, "text": ""}
        try:
            if self.size > limits.archive_member_bytes:
                raise TooLargeError
            if where.startswith("data:"):
                data = base64.b64decode(where.partition(",")[2])
            elif source := self.around.sources.find(where):
                data = source.read(limits)
            else:
                self.leave_out("pictures and files that are not in the export")
                return missing
            if is_picture(name, data) or where.startswith("data:image/"):
                return missing | {"pictures": [self.picture(data)]}
            file, images, _ = read_attachment(name, data, limits, sees=False)
        except TooLargeError:
            self.leave_out("pictures and files that are too large")
        except (BadFileError, ValueError):
            self.leave_out("pictures and files that are damaged, or of a kind that cannot be attached")
        else:
            self.size += len(file.text)
            return missing | {"text": file.text, "pictures": [self.picture(image.data) for image in images]}
        return missing

    def picture(self, data: bytes) -> str:
        """Returns its digest."""
        if (image := Image(data)).digest not in self.pictures:
            self.pictures[image.digest] = image if self.around.is_stored(image) else read_picture(data)
            self.size += len(data)
        return image.digest


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
