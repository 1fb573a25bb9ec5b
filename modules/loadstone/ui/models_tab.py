"""The Models tab: the catalog, a loader and its options, and what is loaded."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.loaders.adapters import find_adapters
from loadstone.models.loaders.base import PACKED, Loader
from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.models.loaders.options import ALL_OPTIONS, EXPERTS, HINTS, PLACEMENT, ROPE
from loadstone.models.loaders.registry import find_loader, why_not
from loadstone.options import Option
from loadstone.shared import SharedState
from loadstone.ui.controls import on_commit, option_control, option_value, or_none
from loadstone.ui.download_panel import DownloadPanel
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import AT_ONCE, IN_ORDER, Updates, clear_on_change, on_signal, panel, signal

_SHOWN = {option.name: option for option in ALL_OPTIONS if option not in HINTS}


class ModelsTab:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        with gr.Row(elem_id="models-layout", elem_classes="cards"):
            with gr.Column(scale=3, min_width=320):
                panel("model-card-holder", '<section id="model-card" class="card"></section>')
                self._catalog = panel("catalog")
                with gr.Column(elem_classes="card", elem_id="load-form"):
                    self._loaders = panel("loaders")
                    with gr.Row(elem_id="load-options", elem_classes=["fields", "as-you-type"]):
                        self._options = {name: _control(option) for name, option in _SHOWN.items()}
                    self._plan = panel("load-plan")
                    self._notice = panel("load-notice")
                    self._load = gr.Button("Load", variant="primary", elem_id="load", elem_classes="action")
            with gr.Column(scale=2, min_width=300):
                with gr.Column(elem_classes="card"):
                    self._downloads = DownloadPanel(shared)
                panel("package-list-holder", '<section id="package-list" class="card"></section>')
        self._model, self._loader = signal("model"), signal("loader")

    def wire(self, changed: gr.HTML) -> None:
        model, loader, controls, command = self._model, self._loader, set(self._options.values()), signal("command")
        outputs = {model, loader, self._catalog, self._loaders, self._notice, self._load, *controls}
        form, outputs = {model, loader, *controls}, outputs | {self._plan}
        for source, handler in ((model, self._select), (loader, self._view), (changed, self._refresh)):
            on_signal(source, partial(self._with_plan, handler), form, outputs)
        # Not on `change`: that also fires while a model's options are filled in, before the model itself has been.
        on_commit("load-options", controls, self._preview, form, self._plan)
        clear_on_change(self._notice, [*self._options.values(), loader])
        on_signal(command, self._command, command, outputs, **AT_ONCE)
        self._load.click(self._start, {model, loader, *controls}, self._notice, **IN_ORDER)
        self._downloads.wire()

    def _with_plan(self, handler: Callable[[Updates], Updates], values: Updates) -> Updates:
        updates = handler(values)
        chosen = {one: updates[one] for one in (self._model, self._loader) if one in updates}
        filled = {one: updates[one]["value"] for one in self._options.values() if "value" in updates[one]}
        return updates | {self._plan: self._preview(values | chosen | filled)}

    def _refresh(self, values: Updates) -> Updates:
        if self._shared.catalog.find(values[self._model]):
            return self._view(values)
        current, usable = self._shared.models.current, [e for e in self._shared.catalog.scan() if not e.problem]
        name = current.name if current else usable[0].name if usable else ""
        return self._select({self._model: name})

    def _select(self, values: Updates) -> Updates:
        loader, saved = self._shared.models.remembered.choice(values[self._model])
        offered = [one.name for one in self._shared.models.planner.loaders]
        loader = self._shared.settings.default_loader or (loader if loader in offered else offered[0])
        saved |= self._shared.settings.default_options
        updates = self._view(values | {self._loader: loader})
        for name, option in _SHOWN.items():
            unset = option.choices[0] if option.choices else ""
            updates[self._options[name]] |= {"value": str(saved.get(name, unset))}
        return updates | {self._model: values[self._model], self._loader: loader, self._notice: ""}

    def _view(self, values: Updates) -> Updates:
        models, entries = self._shared.models, self._shared.catalog.scan()
        entry = next((entry for entry in entries if entry.name == values[self._model]), None)
        offered = models.planner.loaders
        chosen = next((loader for loader in offered if loader.name == values[self._loader]), offered[0])
        unavailable = models.planner.unavailable()
        loaders = [(loader, why_not(loader, entry, unavailable)) for loader in offered]
        applicable = _applicable(chosen, entry)
        controls = {control: gr.update(visible=name in applicable) for name, control in self._options.items()}
        adapters = find_adapters(self._shared.settings.lora_dir)
        controls[self._options["lora"]]["choices"] = or_none([*adapters])
        controls[self._options["draft_model"]]["choices"] = or_none(_smaller_than(entry, entries))
        return {
            self._catalog: fragment(
                "models.catalog",
                entries=entries,
                selected=entry,
                loaded=[model.name for model in models.residents if not model.asleep],
                downloading=self._downloads.in_progress(entries),
                folders=self._shared.settings.model_dirs,
            ),
            self._loaders: fragment("models.loaders", entry=entry, loaders=loaders, chosen=chosen),
            self._load: gr.update(interactive=bool(entry and not entry.problem)),
            **controls,
        }

    def _choice(self, values: Updates) -> tuple[str, str, dict[str, object]]:
        loader = find_loader(values[self._loader] or "auto", self._shared.models.planner.loaders)
        entry = self._shared.catalog.get(values[self._model])
        hidden = _hidden(loader, entry)
        options = {
            name: None if name in hidden else option_value(option, values[self._options[name]])
            for name, option in _SHOWN.items()
            if option in loader.options
        }
        return entry.name, loader.name, options

    def _preview(self, values: Updates) -> str:
        if not (entry := self._shared.catalog.find(values[self._model])) or entry.problem:
            return ""
        try:
            return fragment("plan.preview", route=self._shared.models.preview(*self._choice(values)))
        except LoadstoneError as error:
            return fragment("plan.refusal", text=error, plan=error.plan if isinstance(error, NoRoomError) else None)

    def _start(self, values: Updates) -> str:
        try:
            self._shared.load_in_background(*self._choice(values))
        except LoadstoneError as error:
            return fragment("common.problem", text=error)
        return ""

    def _command(self, command: str) -> Updates:
        shared, (verb, _, name) = self._shared, command.partition(" ")
        try:
            if verb == "load":
                shared.load_in_background(name)
                return self._with_plan(self._select, {self._model: name})
            if verb == "reload":
                shared.models.in_background("Reloading the model", shared.models.reload)
            elif verb == "unload":
                shared.models.unload(name or None)
            elif verb == "get":
                repository, _, gguf = name.partition(":")
                shared.download_and_load(repository, gguf)
            elif verb == "install":
                shared.installer.start(retry=True)
            elif verb == "cancel-load" and (task := shared.models.task):
                task.cancel()
        except LoadstoneError as error:
            return {self._notice: fragment("common.problem", text=error)}
        return {self._notice: ""}


def _control(option: Option) -> Any:
    if option.name in ("gpu_memory", "cpu_memory"):
        option = replace(option, label=f"{option.label}, in GiB")
    return option_control(option, "option", named=option.name in ("lora", "draft_model"))


def _smaller_than(entry: ModelEntry | None, entries: list[ModelEntry]) -> list[str]:
    usable = [other for other in entries if not other.problem and other.kind not in ("remote", "rwkv")]
    return [other.name for other in usable if entry and (other.parameters or 0) < (entry.parameters or 0)]


def _applicable(loader: Loader, entry: ModelEntry | None) -> set[str]:
    """The names of the options that the form shows for this loader and model."""
    kind = entry.kind if entry else "float"
    only_if = {
        "base_model": bool(entry and (entry.needs_base or entry.format == "ggml")),
        "embeddings": kind in PACKED,
        "rwkv_strategy": kind == "rwkv",
        "lora": kind != "rwkv",
        "lora_scale": kind != "rwkv",
    }
    return {option.name for option in loader.options if only_if.get(option.name, True)} - _hidden(loader, entry)


def _hidden(loader: Loader, entry: ModelEntry | None) -> set[str]:
    """The names of the options that cannot apply, and so must not be sent with a value left from another choice."""
    kind = entry.kind if entry else "float"
    if kind == "remote":
        return _SHOWN.keys() - {"context_length"}
    hidden: set[str] = set()
    if kind == "rwkv":
        hidden |= {option.name for option in PLACEMENT}
        hidden |= {"speculation", "draft_model", "flash_attention", "cache_type"}
    if entry and entry.experts_used == 1:
        hidden |= {option.name for option in EXPERTS}
    if entry and entry.rope != "plain" and not entry.needs_base:
        hidden |= {option.name for option in ROPE}
    if kind != "float":
        hidden |= {"precision", "disk"}
    if loader.name == "llama.cpp":
        hidden.add("disk")
    if loader.name in ("auto", "llama.cpp"):
        hidden.add("auto_devices")
    return hidden
