"""A chat's sampling: its sliders, and the presets that fill them."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import gradio as gr

from loadstone.chat.context import chat_sampling
from loadstone.chat.presets import complete_sampling
from loadstone.chat.store.records import ChatSettings
from loadstone.engine.sampling import BREAKERS, NUMBERS, PARAMETERS, Sampling, parse_breakers
from loadstone.errors import LoadstoneError
from loadstone.people import acting
from loadstone.shared import SharedState
from loadstone.ui.controls import name_list, on_commit, or_none, slider
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import AT_ONCE, Updates, on_signal, panel, signal

_FOLDED = [name for family in ("xtc_", "mirostat_", "dry_") for name in NUMBERS if name.startswith(family)]

Handler = Callable[[Updates], Updates]


class SamplingControls:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._uploads, self._presets = shared, uploads, shared.presets
        self._preset = name_list("Preset", "preset", value="")
        panel("preset-buttons", fragment("chat.preset_buttons"))
        self._notice = panel("preset-notice")
        self.defaults = gr.Checkbox(True, label="Use the model's defaults")
        values = self._values({})
        self._sliders = {name: _slider(name, values[name]) for name in NUMBERS if name not in _FOLDED}
        with gr.Accordion("XTC, mirostat and DRY", open=False, elem_id="more-sampling"):
            self._sliders |= {name: _slider(name, values[name]) for name in _FOLDED}
            self._breakers = gr.Textbox(_quoted(values[BREAKERS]), label="DRY sequence breakers", max_lines=1)
        self.inputs = {self._preset, self.defaults, self._breakers, *self._sliders.values()}
        self.outputs = {*self.inputs, self._notice}

    def wire(
        self, save: Handler, in_force: Callable[[Updates], ChatSettings], inputs: set[Any], outputs: set[Any]
    ) -> None:
        order, upload = signal("preset"), signal("import-presets")

        def saving(action: Handler) -> Handler:
            def handler(values: Updates) -> Updates:
                try:
                    updates = action(values)
                except LoadstoneError as error:
                    return self.show(in_force(values).sampling) | {self._notice: fragment("common.problem", text=error)}
                return {self._notice: ""} | updates | save(values | updates)

            return handler

        def slide(values: Updates) -> Updates:
            own = {self.defaults: False}  # the page unticks it too, but after a key that comes too late
            return own | {self._notice: ""} | self._matching(values | own) | save(values | own)

        def add(values: Updates) -> Updates:
            outcome = self._presets.import_files(self._uploads.get(values[upload], last_use=True))
            notice = {self._notice: fragment("common.imported", result=outcome, noun="preset")}
            return (self._load(outcome.keys[0]) if outcome.keys else {}) | notice

        sliders = self._sliders.values()
        touched = [self._breakers.input, *(one.input for one in sliders)]
        gr.on(touched, None, None, self.defaults, js="() => false", **AT_ONCE)
        on_commit("sampling", [self._breakers, *sliders], slide, inputs, outputs)
        toggle = saving(lambda values: self.show({}) if values[self.defaults] else {})
        on_commit("sampling-defaults", [self.defaults], toggle, inputs, outputs)
        choose = saving(lambda values: self._load(values[self._preset]))
        on_commit("choose-preset", [self._preset], choose, inputs, outputs)
        on_signal(
            order, saving(lambda values: self._do(values, **json.loads(values[order]))), {order, *inputs}, outputs
        )
        on_signal(upload, saving(add), {upload, *inputs}, outputs)

    def read(self, values: Updates) -> dict[str, Any]:
        return {} if values[self.defaults] else self._typed(values)

    def show(self, chosen: Mapping[str, Any], key: str = "") -> Updates:
        values = self._values(chosen)
        return {one: values[name] for name, one in self._sliders.items()} | {
            self._breakers: _quoted(values[BREAKERS]),
            self.defaults: not chosen,
            self._preset: self.choices()[self._preset] | {"value": key or self._preset_like(chosen)},
            self._notice: "",
        }

    def as_shown(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """What `read` gives after `show`. A chat may have stored only some parameters, and the sliders show all."""
        values = self._values(chosen)
        return complete_sampling({name: values[name] for name in PARAMETERS}) if chosen else {}

    def show_defaults(self, shown: Updates) -> Updates:
        """Only those that differ, so as not to put back a slider that has been moved since `shown` was sent."""
        values = self._values({})
        return {one: values[name] for name, one in self._sliders.items() if shown[one] != values[name]}

    def choices(self) -> Updates:
        presets = [(preset.name, key) for key, preset in self._presets.all().items()]
        return {self._preset: gr.update(choices=[*or_none([]), *presets])}

    def _typed(self, values: Updates) -> dict[str, Any]:
        sampling = {name: values[one] for name, one in self._sliders.items()}
        if empty := [NUMBERS[name].label for name, one in sampling.items() if not isinstance(one, int | float)]:
            raise LoadstoneError(f"{empty[0]} needs a number.")
        return complete_sampling(sampling | {BREAKERS: parse_breakers(values[self._breakers] or "")})

    def _load(self, key: str) -> Updates:
        if not key:
            return self.show({})
        if key not in self._presets.all():
            key = self._presets.require(key)  # a name that was typed, and not chosen
        owner = fragment("characters.preset_owner", is_own=self._presets.is_own(key), is_admin=acting().is_admin)
        return self.show(self._presets.get(key).sampling, key) | {self._notice: owner}

    def _do(self, values: Updates, do: str, text: str = "") -> Updates:
        if do == "save":
            return self._load(self._presets.keep(text, self._typed(values)))
        if do == "restore":
            return self._load(self._presets.restore(text))
        if not (key := values[self._preset]):
            raise LoadstoneError("Choose the preset first.")
        if do == "share":
            self._presets.share(key, self._presets.is_own(key))
            return self._load(key)
        said, order = (
            f"{self._presets.get(key).name} was deleted.",
            {"do": "restore", "text": self._presets.remove(key)},
        )
        notice = fragment("common.undo", text=said, order=order, signal="preset")
        return {self._preset: self.choices()[self._preset] | {"value": ""}, self._notice: notice}

    def _matching(self, values: Updates) -> Updates:
        try:
            return {self._preset: self._preset_like(self.read(values))}
        except LoadstoneError:
            return {}

    def _preset_like(self, chosen: Mapping[str, Any]) -> str:
        return next((key for key, preset in self._presets.all().items() if preset.sampling == chosen), "")

    def _values(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return vars(Sampling()) | chat_sampling(self._shared.selection.current) | dict(chosen)


def _slider(name: str, value: float) -> gr.Slider:
    return slider(NUMBERS[name].label, *NUMBERS[name].slider, value)


def _quoted(breakers: list[str]) -> str:
    return json.dumps(list(breakers), ensure_ascii=False)[1:-1]
