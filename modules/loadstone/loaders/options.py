"""Loader options, declared once for the UI, the API and the command line. One left unset is chosen for you."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadstone.errors import LoadstoneError
from loadstone.settings import OptionValue


@dataclass(frozen=True)
class Option:
    name: str
    label: str
    help: str
    bounds: tuple[int, int] | None = None  # for a whole number
    choices: tuple[str, ...] = ()

    def parse(self, value: object) -> OptionValue:
        if self.bounds is None:
            if not isinstance(value, str) or (self.choices and value not in self.choices):
                wanted = f"one of {', '.join(self.choices)}" if self.choices else "text"
                raise LoadstoneError(f"{self.name} must be {wanted}, not {value!r}.")
            return value
        lowest, highest = self.bounds
        if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest or value % 1:
            raise LoadstoneError(f"{self.name} must be a whole number from {lowest} to {highest:,}, not {value!r}.")
        return int(value)


CONTEXT_LENGTH = Option(
    "context_length",
    "Context length",
    "Default: the model's, up to 8,192.",
    (16, 2**24),
)
THREADS = Option("threads", "CPU threads", "Default: one for each physical core.", (1, 1024))
GPU_LAYERS = Option("gpu_layers", "GPU layers", "Default: as many as fit. -1 is all.", (-1, 10_000))
DEVICE = Option("device", "Device", "Default: the GPU, if there is one.", choices=("auto", "gpu", "cpu"))
TOKENIZER = Option("tokenizer", "Tokenizer", "Take it from another model's folder.")

ALL_OPTIONS = (CONTEXT_LENGTH, THREADS, GPU_LAYERS, DEVICE, TOKENIZER)


def resolve_options(
    loader: str, declared: Sequence[Option], inherited: Mapping[str, object], given: Mapping[str, object]
) -> dict[str, OptionValue]:
    """`given` over `inherited`. A given None goes back to the default; inherited ones of other loaders drop out."""
    known = {option.name: option for option in declared}
    if unknown := sorted(given.keys() - known.keys()):
        hint = " It can be given only on the command line." if "trust_remote_code" in unknown else ""
        raise LoadstoneError(
            f"The {loader} loader has no option {', '.join(unknown)}.{hint} Its options are {', '.join(known)}."
        )
    merged = {**inherited, **given}
    return {name: option.parse(merged[name]) for name, option in known.items() if merged.get(name) is not None}
