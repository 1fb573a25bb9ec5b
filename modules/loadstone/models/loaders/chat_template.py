"""The chat template that a user has put in the place of a model's own."""

from collections.abc import Sequence
from pathlib import Path

from loadstone.errors import LoadError
from loadstone.files import read_text

_SUFFIXES = (".jinja", ".jinja2", ".j2")


def chosen_template(name: str, folders: Sequence[Path], *, trusted: bool) -> str:
    """The text of a file in one of these folders. Only a `trusted` name may lead out of them."""
    path = Path(name)
    if path.suffix.lower() not in _SUFFIXES:
        raise LoadError(f"chat_template must name a .jinja file, and '{name[:80]}' is none. Save the template as one.")
    is_inside = not path.anchor and ".." not in path.parts
    places = [folder / path for folder in folders] if is_inside or trusted else []
    if not (found := next((place for place in places if place.is_file()), None)):
        raise LoadError(
            f"There is no chat template named '{name[:200]}'. Put the file beside the model or in the models folder, "
            "or give its path with --chat-template."
        )
    if not (text := read_text(found)).strip():
        raise LoadError(f"The chat template {name} is empty. Fill it in, or unset chat_template.")
    return text
