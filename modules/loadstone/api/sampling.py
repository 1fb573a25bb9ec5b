"""The sampling fields of each protocol's request, made from `Sampling`, which checks their ranges."""

from typing import TYPE_CHECKING, Any

from pydantic import AliasChoices, BaseModel, Field, create_model

from loadstone.engine.sampling import BREAKERS, LLAMA_CPP_NAMES, NUMBERS


def _field(name: str, **more: Any) -> Any:
    parameter = NUMBERS[name]
    lowest, highest = parameter.bounds
    shown = {"minimum": more.get("ge", lowest), "maximum": highest}
    kind = int if parameter.is_whole else float
    return kind | None, Field(None, title=parameter.label, json_schema_extra=shown, **more)


_OPENAI = {name: _field(name) for name in NUMBERS} | {
    "top_k": _field("top_k", ge=-1),  # vLLM's way to switch it off
    "mirostat_mode": _field("mirostat_mode", validation_alias=AliasChoices("mirostat_mode", "mirostat")),
    "repetition_penalty": _field(
        "repetition_penalty", validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    ),
    BREAKERS: (str | list[str] | None, None),
}
_OLLAMA = {
    name: _field(name, alias=LLAMA_CPP_NAMES.get(name)) for name in NUMBERS if not name.startswith(("dry_", "xtc_"))
}

if TYPE_CHECKING:  # mypy takes no base class that is made at run time
    OpenAISampling = BaseModel
    OllamaSampling = BaseModel
else:
    OpenAISampling = create_model("OpenAISampling", **_OPENAI)
    OllamaSampling = create_model("OllamaSampling", **_OLLAMA)
