"""Each person's recent prompts and replies, for n-gram lookup. Those of a chat that has been deleted are dropped."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from loadstone.engine.disk.folders import is_kept

_MOST_TOKENS, _MOST_TEXTS = 65_536, 64  # for each person
_OPENING = 8  # a reply's last tokens may be spelt differently in the next turn's prompt

Stored = Callable[[Path], Iterable[tuple[Path, Sequence[int]]]]  # what is on disk for the owner of a folder


def spelt(keys: Iterable[int]) -> str:
    """A letter for each token, as a string is searched many times faster than a list."""
    return "".join([chr(key) for key in keys if key >= 0])


class EarlierTexts:
    def __init__(self, stored: Stored = lambda _: ()) -> None:
        self._stored = stored
        self._texts: dict[str, list[tuple[Path, str]]] = {}  # the oldest first

    def add(self, owner: str, folder: Path, keys: Sequence[int]) -> None:
        text = spelt(keys)
        texts = [one for one in self._of(owner, folder) if not text.startswith(one[1][:-_OPENING])]
        texts = [*texts[1 - _MOST_TEXTS :], (folder, text[-_MOST_TOKENS:])]
        while sum(len(own) for _, own in texts) > _MOST_TOKENS:
            del texts[0]
        self._texts[owner] = texts

    def for_prompt(self, owner: str, folder: Path, prompt: Sequence[int]) -> list[str]:
        """The latest first. Replies to this very prompt are left out, so that asking again takes the same steps."""
        kept = {one for one in {own for own, _ in self._of(owner, folder)} if is_kept(one)}
        self._texts[owner] = texts = [one for one in self._texts[owner] if one[0] in kept]
        start = spelt(prompt)
        return [text for _, text in reversed(texts) if not text.startswith(start)]

    def _of(self, owner: str, folder: Path) -> list[tuple[Path, str]]:
        if owner not in self._texts:
            self._texts[owner] = []
            for own_folder, keys in [*self._stored(folder)][-_MOST_TEXTS:]:
                self.add(owner, own_folder, keys)
        return self._texts[owner]
