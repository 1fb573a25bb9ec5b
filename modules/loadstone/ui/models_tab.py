"""The Models tab. It is plain HTML, which model_routes.py and hub_routes.py fill, so that a long list stays quick."""

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import AT_ONCE, on_signal, panel, signal


class ModelsTab:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        panel("models-holder", fragment("models.page"))

    def wire(self) -> None:
        command = signal("command")
        on_signal(command, self._command, command, None, **AT_ONCE)

    def _command(self, command: str) -> None:
        """The buttons of the line above the chat, and of what the status poll draws in this tab."""
        shared, (verb, _, name) = self._shared, command.partition(" ")
        try:
            if verb == "reload":
                shared.models.in_background("Reloading the model", shared.models.reload)
            elif verb == "unload":
                shared.models.unload(name or None)
            elif verb == "get":
                repository, _, quantization = name.partition(":")
                shared.download_and_load(repository, quantization)
            elif verb == "install":
                shared.installer.start(retry=True)
            elif verb == "cancel-load" and (task := shared.models.task):
                task.cancel()
        except LoadstoneError as error:
            raise gr.Error(fragment("common.remark", text=error), print_exception=False) from None
