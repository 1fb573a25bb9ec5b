"""The soft prompts in the user's folder."""

from pathlib import Path

from loadstone.errors import NotFoundError
from loadstone.settings import Limits
from loadstone.softprompts.kobold import read_kobold_zip
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.units import format_names


class SoftPromptLibrary:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._last: tuple[object, SoftPrompt] | None = None  # a chat asks for the same one at every turn

    def names(self) -> list[str]:
        return list(self._files())

    def get(self, name: str) -> SoftPrompt:
        """Names are looked up, never joined to a path."""
        files = self._files()
        if name not in files:
            cure = f"Choose from {format_names([*files])}." if files else f"Put its zip file in {self._folder}."
            raise NotFoundError(f"There is no soft prompt named '{name}'. {cure}")
        path = files[name]
        identity, last = (path, path.stat().st_size, path.stat().st_mtime_ns), self._last
        if last is None or last[0] != identity:
            self._last = last = identity, read_kobold_zip(path, self._limits.archive_member_bytes)
        return last[1]

    def _files(self) -> dict[str, Path]:
        paths = sorted(self._folder.glob("[!.]*"), key=lambda path: path.name.casefold())
        return {path.stem: path for path in paths if path.suffix.lower() == ".zip" and path.is_file()}
