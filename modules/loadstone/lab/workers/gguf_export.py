"""Writes a GGUF that needs nothing beside it, and rounds it with llama.cpp's quantizer. It runs in a worker."""

import ctypes
import os
import random
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import gguf

from loadstone.engine.tokenizers.huggingface import HuggingFaceTokenizer, TokenizerFiles
from loadstone.errors import LoadError, LoadstoneError
from loadstone.formats.gguf_vocabulary import GgufVocabulary, from_definition
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.repack import Repack
from loadstone.runtimes.llama_cpp.binding import llama
from loadstone.runtimes.llama_cpp.tokenizer import read_tokenizer
from loadstone.tasks import Report, with_time_left

# llama.cpp does not read a tokenizer's rule for cutting words. It has a list of rules, which are tried here in turn.
_SPLITTERS = (
    "llama-bpe", "qwen2", "gpt-2", "smollm", "tekken", "gpt-4o", "deepseek-v3", "deepseek-llm", "deepseek-coder",
    "falcon", "dbrx",
)  # fmt: skip
_SAMPLES = (
    "The keeper's log: WE'LL sail at 06:45 on 12/03/2024, with 1234567 barrels (3.14159%), won't we?",
    "def areaOf(x_1):\n\tif x_1 >= 10:\n        return {'a': [x_1**2]}  # ok/\n\n\n}\r\n\r\n",
    'One  two   three    \n \n  4 and  55 or..."quoted"-text!!\n',
    "Déjà vu, Größe, naïve. Привет, мир! 你好世界。こんにちは 안녕 مرحبا 🙂",
)
_RANDOM_SAMPLES, _PIECES_IN_EACH = 200, 12


def write_standalone(
    repack: Repack, tokenizer: TokenizerFiles, end_tokens: frozenset[int], target: Path, report: Report
) -> list[str]:
    """Write the weights, vocabulary and chat template as one GGUF. Returns notes for the user."""
    report("Trying its tokenizer on llama.cpp", None)
    original = HuggingFaceTokenizer(tokenizer)
    facts = original.facts
    vocab_size = next(rule.shape[0] for rule in repack.mapping.rules if rule.target == "token_embd.weight")
    values: dict[str, int | bool | str] = {"ggml.add_bos_token": facts.automatic_bos is not None}
    values |= {"ggml.add_space_prefix": facts.adds_first_space, "ggml.add_eos_token": False}
    values |= {} if facts.automatic_bos is None else {"ggml.bos_token_id": facts.automatic_bos}
    values |= {"chat_template": facts.chat_template} if facts.chat_template else {}
    more_ends = sorted(token for token in end_tokens - facts.end_tokens if token < vocab_size)
    values |= dict(zip(("ggml.eot_token_id", "ggml.eom_token_id"), reversed(more_ends), strict=False))
    try:
        vocabulary = from_definition(original.definition(), vocab_size, facts.named_tokens, values)
        vocabulary, notes = _with_its_splitter(vocabulary, original, target)
        replace(repack, add_vocabulary=vocabulary.add_to).write(target, with_time_left(report, "Writing it as GGUF"))
    except UnmappableError as why:
        raise LoadstoneError(f"It cannot be written as GGUF, because {why}. Use it as it is.") from None
    return notes


def round_to(kind: str, source: Path, target: Path, threads: int, report: Report) -> None:
    progress, said = with_time_left(report, f"Rounding it to {kind}"), list[str]()

    @llama.llama_log_callback
    def listen(_: int, line: bytes, __: object) -> None:
        said.append(text := line.decode(errors="replace").strip())
        if match := re.match(r"\[\s*(\d+)/\s*(\d+)]", text):
            progress("", (int(match[1]) - 1) / int(match[2]))

    llama.llama_log_set(listen, None)
    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise LoadstoneError(f"llama.cpp could not quantize it. It said: {next(filter(None, reversed(said)), '')}")


def _with_its_splitter(
    vocabulary: GgufVocabulary, original: HuggingFaceTokenizer, scratch: Path
) -> tuple[GgufVocabulary, list[str]]:
    samples = [*_SAMPLES, *_random_samples(original)]
    wanted, outcomes = [original.split(sample) for sample in samples], []
    for splitter in _SPLITTERS if vocabulary.is_byte_level else (vocabulary.splitter,):
        writer = gguf.GGUFWriter(scratch, "llama")
        (tried := replace(vocabulary, splitter=splitter)).add_to(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        try:
            theirs = read_tokenizer(scratch)
        except LoadError:  # a name that this llama.cpp does not know
            continue
        wrong = [sample for sample, tokens in zip(samples, wanted, strict=True) if theirs.split(sample) != tokens]
        if not wrong:
            return tried, []
        outcomes += [] if {*wrong} & {*_SAMPLES} else [(wrong, tried)]
    if not outcomes:
        raise UnmappableError("llama.cpp has no way to cut a text into the tokens that its own tokenizer gives")
    wrong, tried = min(outcomes, key=lambda outcome: len(outcome[0]))
    return tried, [f"llama.cpp tokenizes {len(wrong)} of {len(samples)} test texts differently, such as {wrong[0]!r}."]


def _random_samples(original: HuggingFaceTokenizer) -> list[str]:
    """Test texts made of the tokenizer's own pieces, which bring out the differences that matter for it."""
    draw, control = random.Random(0), set(original.facts.control_tokens.values())
    tokens = [token for token in range(original.size) if token not in control]
    texts = (b"".join(map(original.piece, draw.choices(tokens, k=_PIECES_IN_EACH))) for _ in range(_RANDOM_SAMPLES))
    # Some vocabularies lack the bytes of control characters, and llama.cpp then aborts.
    kept = ("".join(c for c in text.decode(errors="ignore") if c.isprintable() or c in "\n\t") for text in texts)
    return [unicodedata.normalize("NFC", f"A{text}") for text in kept]
