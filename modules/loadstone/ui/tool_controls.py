"""A chat's choice of MCP tools. static/tools.js draws it, and keeps what is ticked in a signal."""

import json
from typing import Any

from loadstone.chat.store.records import ChatSettings
from loadstone.files import whole_text
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import Updates, panel, signal


class ToolControls:
    def __init__(self) -> None:
        panel("tool-choice-holder", fragment("tools.chooser"))
        self.chosen = signal("chosen-tools")  # it is sent at each change

    def read(self, values: Updates) -> dict[str, Any]:
        return {"tools": [whole_text(str(entry)) for entry in json.loads(values[self.chosen] or "[]")]}

    def show(self, settings: ChatSettings) -> Updates:
        return {self.chosen: json.dumps(settings.tools)}
