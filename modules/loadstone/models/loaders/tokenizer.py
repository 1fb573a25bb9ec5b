"""Finds the tokenizer for a model, converting older tokenizer files where need be."""

from functools import partial
from pathlib import Path

from loadstone.engine.tokenizers.huggingface import TokenizerFiles
from loadstone.errors import LoadError
from loadstone.files import written_aside
from loadstone.models.catalog.folders import has_tokenizer
from loadstone.models.loaders.repack_cache import source_identity
from loadstone.process.parent import run_job
from loadstone.settings import Settings
from loadstone.tasks import Report, Task


def tokenizer_files(folder: Path, settings: Settings, task: Task) -> TokenizerFiles:
    if (folder / "tokenizer.json").is_file():
        return TokenizerFiles(folder, folder / "tokenizer.json")
    if not has_tokenizer(folder):
        raise LoadError(
            f"There is no tokenizer in {folder.name}. Copy its tokenizer.json there, choose another folder under "
            "the Tokenizer option, or start Loadstone with --tokenizer FOLDER."
        )
    sources = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".model") and path.is_file())
    converted = settings.cache_dir / "tokenizers" / f"{source_identity(sources)}.json"
    if not converted.is_file():
        task.report("Converting the tokenizer")
        with written_aside(converted) as aside:
            run_job(partial(_convert, folder, aside, settings.trust_remote_code), "tokenizer", task)
    return TokenizerFiles(folder, converted)


def _convert(folder: Path, target: Path, trust_remote_code: bool, _: Report) -> None:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer.backend_tokenizer.save(str(target))
    except Exception as error:  # transformers raises whatever its many tokenizer classes do
        raise LoadError(
            f"The tokenizer in {folder.name} cannot be converted to a tokenizer.json ({str(error)[:300]}). "
            "Choose a folder that has one under the Tokenizer option, or with --tokenizer."
        ) from None
