"""Where the text of the lab's three commands comes from."""

import argparse
from typing import TYPE_CHECKING

from loadstone.cli.common import absolute_path
from loadstone.cli.parser import Parser
from loadstone.cli.state import add_permission_flags
from loadstone.errors import LoadstoneError
from loadstone.files import read_bytes
from loadstone.lab.data_sets import NAMED, DataSet

if TYPE_CHECKING:
    from loadstone.lab.corpus import Corpus
    from loadstone.shared import SharedState


def add_lab_flags(parser: Parser, purpose: str) -> None:
    group = parser.add_argument_group(f"the text {purpose}; by default, the model writes it")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--text",
        type=absolute_path,
        action="append",
        metavar="FILE",
        help="text, PDF or .docx, or examples as JSONL or CSV; may be repeated",
    )
    source.add_argument("--chats", nargs="*", metavar="TITLE", help="these saved chats, or all of them")
    source.add_argument("--dataset", metavar="NAME", help=f"{', '.join(NAMED)}, or a repository's name")
    group.add_argument("--dataset-dir", type=absolute_path, metavar="DIR", help="a local copy of that data set")
    add_permission_flags(parser.settable_group())


def corpus_of(flags: argparse.Namespace, shared: "SharedState") -> "Corpus":
    from loadstone.lab.corpus import Corpus
    from loadstone.training.saved_chats import read_chats

    if flags.dataset is not None:
        return Corpus.of_data_set(DataSet(flags.dataset.strip(), flags.dataset_dir))
    if flags.dataset_dir:
        raise LoadstoneError("--dataset-dir needs a --dataset, to say which one it is a copy of.")
    if flags.chats is not None:
        return Corpus.of_examples(read_chats(shared.chats.store, flags.chats))
    files = [(path.name, read_bytes(path)) for path in flags.text or ()]
    return Corpus.of_files(files, shared.settings.limits) if files else Corpus()
