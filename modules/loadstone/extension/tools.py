"""An extension's function as a tool: its schema, from its signature, and a checked call of it."""

import copy
import inspect
import json
from collections.abc import Callable
from typing import Any, Self, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from loadstone.extension import User
from loadstone.extension.enabled import Enabled


class Tool:
    def __init__(self, owner: Enabled, function: Callable[..., object]) -> None:
        self.owner, self.name, self._function = owner, function.__name__, function
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        self._user_arguments = [name for name in parameters if hints.get(name) is User]
        self._supplied: dict[str, User] = {}
        fields: dict[str, Any] = {
            name: (hints.get(name, Any), ... if one.default is one.empty else one.default)
            for name, one in parameters.items()
            if name not in self._user_arguments
        }
        self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):  # they repeat the names, at a cost in tokens
            part.pop("title", None)
        self.description = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": schema}

    def for_user(self, user: User) -> Self:
        bound = copy.copy(self)
        bound._supplied = dict.fromkeys(self._user_arguments, user)
        return bound

    def run(self, arguments: object) -> str:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            first = error.errors()[0]
            return f"Error in the arguments: {'.'.join(map(str, first['loc']))} {first['msg']}."
        with self.owner.guarded(f"its tool {self.name}"):
            result = self._function(**dict(checked), **self._supplied)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
