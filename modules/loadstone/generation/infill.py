"""Fill in the middle: the prompt with which a code model writes what goes between two texts."""

from dataclasses import dataclass, replace

from loadstone.engine.request import Request
from loadstone.engine.tokenizers.base import LITERAL_MARK, TokenizerInfo
from loadstone.generation.templates import as_text
from loadstone.models.model import Model

_PREFIX, _SUFFIX = object(), object()
# Each family's marks, in the order that it was trained with.
_LAYOUTS: tuple[tuple[object, ...], ...] = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", _PREFIX, "<fim-suffix>", _SUFFIX, "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", _PREFIX, "<\uff5cfim▁hole\uff5c>", _SUFFIX, "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", _PREFIX, "<|code_suffix|>", _SUFFIX, "<|code_middle|>"),  # GLM
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
_FILE_MARKS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")  # each goes before a file's name
_ENDS = (*_FILE_MARKS, "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<repo_name>", "▁<EOT>")


@dataclass(frozen=True)
class Infill:
    """The request's `text` is what comes before the gap."""

    suffix: str
    files: tuple[tuple[str, str], ...] = ()  # the names and texts of others that the model should see

    def files_as_text(self) -> str:
        return "".join(f"{name}\n{text}\n\n" for name, text in self.files)


def infill_prompt(model: Model, prefix: str, infill: Infill, base: Request) -> Request:
    tokenizer = model.tokenizer
    known = tokenizer.control_tokens.keys() | tokenizer.added_tokens
    layout = next((one for one in _LAYOUTS if _marks(one) <= known), None)
    if layout is None:
        raise model.cannot("a `suffix`, as it has no marks for filling in", "Use a code model, such as Qwen2.5-Coder.")
    ends = sorted(known & {*_ENDS, *_marks(layout)})

    def plain(text: str) -> str:
        """Marks that it spells are text, and it gains no space at its start."""
        return LITERAL_MARK + as_text(text, {*tokenizer.control_tokens, *ends})

    texts = {_PREFIX: plain(f" {prefix}" if layout[0] == "▁<PRE>" else prefix), _SUFFIX: plain(infill.suffix)}
    text = "".join(texts.get(part, str(part)) for part in layout)
    if infill.files and (mark := next((one for one in _FILE_MARKS if one in known), None)):
        text = "".join(mark + plain(f"{name}\n{body}") for name, body in (*infill.files, ("file", ""))) + text
    elif infill.files:
        text = plain(infill.files_as_text()) + text
    return _ending_at(ends, tokenizer, base.with_tokens(model.encode(text, model.most_counted)))


def _marks(layout: tuple[object, ...]) -> set[str]:
    return {part for part in layout if isinstance(part, str)}


def _ending_at(marks: list[str], tokenizer: TokenizerInfo, request: Request) -> Request:
    """A model that goes on to another gap or another file has filled this one."""
    control = tokenizer.control_tokens
    return replace(
        request,
        end_tokens=request.end_tokens | {control[mark] for mark in marks if mark in control},
        stop=request.stop + tuple(mark for mark in marks if mark not in control),
    )
