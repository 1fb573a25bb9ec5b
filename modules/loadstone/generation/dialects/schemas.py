"""What a tool's JSON schema says of the type of an argument."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_PYTHON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def type_name(value: object) -> str:
    return _PYTHON_TYPES.get(type(value), "null")


def resolved(schema: object, root: Schema) -> Schema:
    """With its references followed. One that leads nowhere, or in a circle, stays."""
    seen = set()
    while isinstance(schema, Mapping):
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        target: Any = None
        if isinstance(path := schema.get("$ref"), str) and path.startswith("#") and path not in seen:
            seen.add(path)
            target = root
            for step in path.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            target = parts[0]
        if not isinstance(target, Mapping):
            return schema
        schema = {**target, **rest}
    return {}


def choices(schema: object, root: Schema) -> list[Schema]:
    """A union's members, each with at most one type."""
    found, waiting = list[Schema](), [schema]
    for _ in range(10_000):  # a union may refer to itself
        if not waiting:
            break
        one = dict(resolved(waiting.pop(), root))
        if one.pop("nullable", False):
            found.append({"type": "null"})
        union = next((key for key in ("anyOf", "oneOf") if isinstance(one.get(key), list)), None)
        if union:
            members = one.pop(union)
            waiting += [one | dict(resolved(member, root)) for member in reversed(members)]
        elif isinstance(one.get("type"), list):
            waiting += [one | {"type": kind} for kind in reversed(one["type"])]
        else:
            found.append(one)
    return found


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def member(schema: object, key: str, root: Schema) -> Schema:
    """The schema of an object's property."""
    for one in choices(schema, root):
        if isinstance(properties := one.get("properties"), Mapping) and key in properties:
            return resolved(properties[key], root)
    return resolved(resolved(schema, root).get("additionalProperties"), root)


def types_of(schema: object, root: Schema) -> frozenset[str]:
    """Empty if the schema does not say."""
    types = set()
    for one in choices(schema, root):
        if one.get("type") in TYPES:
            types.add(one["type"])
        elif values := listed_values(one):
            types |= {*map(type_name, values)}
        else:
            return frozenset()
    return frozenset(types | {"integer"} if "number" in types else types)
