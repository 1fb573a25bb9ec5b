"""How options are declared, described and parsed, for the loaders, training and the lab.

A set of options is a pydantic model whose fields are made by `option`. `options_of` lists them as `Option`s, from
which come the command line's flags, the browser's forms and the API's schemas. Whichever way values arrive, they go
through `parse_values`. An option that is left unset is chosen by the code that uses it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, WithJsonSchema

from loadstone.errors import LoadstoneError
from loadstone.settings import OptionValue

STRICT = ConfigDict(strict=True, extra="forbid", defer_build=True)  # for every model of options


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def on_or_off(value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value


Whole = Annotated[int, BeforeValidator(_whole)]  # JSON may write 512 as 512.0
Switch = Annotated[Literal["off", "on"], BeforeValidator(on_or_off)]


def words(check: Callable[[str], object]) -> BeforeValidator:
    """For a text of several words, which may also be given as a list. `check` raises a LoadstoneError if it is bad."""

    def joined(value: object) -> str:
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        check(text)
        return text

    return BeforeValidator(joined, json_schema_input_type=str | float | list[str | float])


def option(default: object, label: str, help: str, bounds: tuple[int, int] | None = None) -> Any:
    """A field of a model of options. Every number has bounds."""
    limits = {"ge": bounds[0], "le": bounds[1]} if bounds else {}
    return field(default=default, metadata={"title": label, "description": help, **limits})


@dataclass(frozen=True)
class Option:
    """One field of a model of options, as a flag or a form needs it."""

    name: str
    label: str
    help: str
    bounds: tuple[int, int] | None = None
    annotation: Any = Whole
    choices: tuple[str, ...] = ()  # the default first

    @property
    def is_fractional(self) -> bool:
        return self.annotation is float

    @property
    def takes_words(self) -> bool:
        return get_args(self.annotation)[:1] == (str,)

    @cached_property
    def adapter(self) -> TypeAdapter[OptionValue]:
        lowest, highest = self.bounds or (None, None)
        kind, *validators = _split(self.annotation)
        bounded: Any = Annotated[kind, Field(ge=lowest, le=highest), *validators]
        return TypeAdapter(bounded, config=ConfigDict(strict=True))

    def parse(self, value: object) -> OptionValue:
        try:
            return self.adapter.validate_python(value)
        except ValidationError:
            raise LoadstoneError(f"{self.name} must be {self._wanted()}, not {value!r}.") from None

    def _wanted(self) -> str:
        if self.bounds:
            return f"a {'number' if self.is_fractional else 'whole number'} from {self.bounds[0]} to {self.bounds[1]:,}"
        return f"one of {', '.join(self.choices)}" if self.choices else "text"


def options_of(model: type[Any], *names: str) -> tuple[Option, ...]:
    """A model's options: those that are named, in that order, or else all of them."""
    declared = {}
    for one in fields(model):
        annotation, about = _without_none(one.type), one.metadata
        kind = _split(annotation)[0]
        choices = sorted(get_args(kind), key=lambda choice: choice != one.default)
        bounds = (about["ge"], about["le"]) if "ge" in about else None
        declared[one.name] = Option(one.name, about["title"], about["description"], bounds, annotation, tuple(choices))
    return tuple(declared[name] for name in names or declared)


def parse_values(
    declared: Sequence[Option], given: Mapping[str, object], refusal: str, hint: str = ""
) -> dict[str, Any]:
    """The values that are set, checked. `refusal` starts the error for an unknown name, as in "It has no option"."""
    known = {one.name: one for one in declared}
    if unknown := sorted(given.keys() - known.keys()):
        raise LoadstoneError(f"{refusal} {', '.join(unknown)}.{hint} Its options are {', '.join(known)}.")
    return {name: one.parse(given[name]) for name, one in known.items() if given.get(name) not in (None, "")}


def described_as(declared: Sequence[Option]) -> WithJsonSchema:
    """Annotates a `dict` in an API body, so that the API's schema lists the options that it may hold."""
    properties = {
        one.name: one.adapter.json_schema() | {"title": one.label, "description": one.help} for one in declared
    }
    return WithJsonSchema({"type": "object", "properties": properties})


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        return next(member for member in get_args(annotation) if member is not NoneType)
    return annotation


def _split(annotation: Any) -> tuple[Any, ...]:
    """The type, then its validators."""
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
