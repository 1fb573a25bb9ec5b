"""Has the browser keep what was typed into a form and not saved, for each record that the form shows."""

import json
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import gradio as gr

from loadstone.ui.wiring import AT_ONCE, Updates, signal


class UnsavedEdits:
    """The server's side of static/unsaved.js. A handler returns `signal` to say what it has done with the form."""

    def __init__(self, name: str, fields: Iterable[Any]) -> None:
        """Each field needs an `elem_id`, which names its text in the browser's storage."""
        self._name, self._fields = name, list(fields)
        self.signal: gr.HTML = signal(f"{name}-form")

    def wire(self) -> None:
        ids = [field.elem_id for field in self._fields]
        script = f"() => Loadstone._unsavedValues('{self._name}', {json.dumps(ids)})"
        self.signal.select(None, None, self._fields, js=script, **AT_ONCE)

    def shown(self, key: str, stored: Mapping[Any, Any], *, discard: bool = False) -> Updates:
        """The form has been filled from the record `key`. The page puts that record's unsaved edits over it."""
        return self._tell(did="discard" if discard else "show", key=key, values=self._by_id(stored))

    def saved(self, key: str, values: Mapping[Any, Any], new_key: str) -> Updates:
        """These values have been saved. What was typed since stays unsaved."""
        return self._tell(did="save", key=key, values=self._by_id(values), newKey=new_key)

    def edited(self, key: str, values: Mapping[Any, Any]) -> Updates:
        """For changes that were not typed, such as an uploaded picture."""
        return self._tell(did="edit", key=key, values=self._by_id(values))

    def _by_id(self, values: Mapping[Any, Any]) -> dict[str, str]:
        return {field.elem_id: values[field] or "" for field in self._fields if field in values}

    def _tell(self, **facts: object) -> Updates:
        return {self.signal: news(**facts)}


def news(**facts: object) -> str:
    """A value for a signal that the page must hear of each time, though it hears only of changes."""
    return json.dumps(facts | {"serial": uuid.uuid4().hex})
