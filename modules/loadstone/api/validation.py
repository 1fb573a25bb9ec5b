"""Says what is wrong with a request in the API's own terms. Pydantic's messages speak of Python's types."""

from collections.abc import Mapping, Sequence
from typing import Any

Problem = Mapping[str, Any]  # one of pydantic's errors

# By the first word of an error's type.
_KINDS = {
    "string": "text", "int": "a whole number", "float": "a number", "finite": "a number", "bool": "true or false",
    "list": "a list", "tuple": "a list", "dict": "an object", "model": "an object", "mapping": "an object",
}  # fmt: skip
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_SEE = "/docs lists the fields of each route."


def explained(problems: Sequence[Problem], value: object) -> str:
    """Of the first field of `value` that is wrong. Where it may take several forms, the one that it came nearest."""
    placed = [(_path(problem, value), problem) for problem in problems]
    first = placed[0][0]
    path = max((path for path, _ in placed if path[: len(first)] == first), key=len)
    return sentence(".".join(str(part)[:64] for part in path), [problem for at, problem in placed if at == path])


def sentence(field: str, problems: Sequence[Problem]) -> str:
    """Each of the `problems` is that of one form which the field may take."""
    problem = problems[0]
    about = problem.get("ctx") or {}
    if problem["type"] == "missing":
        return f"`{field}` is missing. {_SEE}"
    if problem["type"] == "extra_forbidden":
        return f"This route has no field `{field}`. {_SEE}"
    if tag := about.get("discriminator"):
        field = f"{field}.{tag[1:-1]}".lstrip(".")
        return (
            f"`{field}` must be one of {about['expected_tags']}." if "tag" in about else f"`{field}` is missing. {_SEE}"
        )
    # A value that is out of bounds has the right type, so the other forms are beside the point.
    if bound := next(filter(None, map(_bound, problems)), None):
        return f"`{field}` must {bound}."
    *others, last = dict.fromkeys(filter(None, map(_kind, problems))) or [""]
    if not last:
        return f"`{field}` is not valid. {_SEE}"
    subject = f"The key `{field}`" if problem["loc"][-1:] == ("[key]",) else f"`{field}`"
    return f"{subject} must be {', '.join(others)}{' or ' if others else ''}{last}."


def _path(problem: Problem, value: Any) -> tuple[str | int, ...]:
    """Without the names of a union's members, which pydantic puts among the keys."""
    path: list[str | int] = []
    for at, part in enumerate(problem["loc"], 1):
        is_index = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if is_index or (isinstance(value, dict) and part in value):
            path.append(part)
            value = value[part]
        elif at == len(problem["loc"]) and problem["type"] == "missing":
            path.append(part)
    return tuple(path)


def _kind(problem: Problem) -> str | None:
    if problem["type"] == "literal_error":
        return str(problem["ctx"]["expected"])
    return _KINDS.get(problem["type"].partition("_")[0])


def _bound(problem: Problem) -> str | None:
    about, unit = problem.get("ctx") or {}, "characters" if problem["type"].startswith("string") else "items"
    if least := about.get("min_length"):
        return "not be empty" if least == 1 else f"have at least {least:,} {unit}"
    if "max_length" in about:
        return f"have at most {about['max_length']:,} {unit}"
    return next((f"be {words} {about[name]:,}" for name, words in _BOUNDS.items() if name in about), None)
