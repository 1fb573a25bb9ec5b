"""What the lab's three commands share: where their text comes from, and the state that they run in."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone.cli.common import absolute_path, common_settings
from loadstone.errors import LoadstoneError
from loadstone.files import read_bytes
from loadstone.lab.data_sets import NAMED, DataSet
from loadstone.loaders.options import Option

if TYPE_CHECKING:
    from loadstone.lab.corpus import Corpus
    from loadstone.shared import SharedState


def add_lab_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    group = parser.add_argument_group(f"the text {purpose}; by default, the model writes it")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--text", type=absolute_path, action="append", metavar="FILE",
        help="text, PDF or .docx, or examples as JSONL or CSV; may be repeated",
    )  # fmt: skip
    source.add_argument("--chats", nargs="*", metavar="TITLE", help="these saved chats, or all of them")
    source.add_argument("--dataset", metavar="NAME", help=f"{', '.join(NAMED)}, or a repository's name")
    group.add_argument("--dataset-dir", type=absolute_path, metavar="DIR", help="a local copy of that data set")
    parser.add_argument("--cpu", action="store_true", help="never use a GPU")
    parser.add_argument("--trust-remote-code", action="store_true", help="let models run their own Python code")


def given(flags: argparse.Namespace, options: Sequence[Option]) -> dict[str, object]:
    return {option.name: value for option in options if (value := getattr(flags, option.name)) is not None}


@contextmanager
def lab_state(flags: argparse.Namespace) -> Iterator["SharedState"]:
    from loadstone.shared import SharedState

    chosen = {"force_cpu": flags.cpu, "trust_remote_code": flags.trust_remote_code}
    with closing(SharedState(replace(common_settings(flags), spare_worker=False, **chosen))) as shared:
        yield shared


def corpus_of(flags: argparse.Namespace, shared: "SharedState") -> "Corpus":
    from loadstone.lab.corpus import Corpus
    from loadstone.studio.saved_chats import read_chats

    if flags.dataset is not None:
        return Corpus.of_data_set(DataSet(flags.dataset.strip(), flags.dataset_dir))
    if flags.dataset_dir:
        raise LoadstoneError("--dataset-dir needs a --dataset, to say which one it is a copy of.")
    if flags.chats is not None:
        return Corpus.of_examples(read_chats(shared.chats.store, flags.chats))
    files = [(path.name, read_bytes(path)) for path in flags.text or ()]
    return Corpus.of_files(files, shared.settings.limits) if files else Corpus()
