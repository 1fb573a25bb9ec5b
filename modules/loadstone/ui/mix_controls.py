"""A chat's soft prompt, with its strength, blend and stack. A control vector has a slider of its own."""

from dataclasses import replace
from typing import Any

import gradio as gr

from loadstone.chat.conversations import loaded_model
from loadstone.chat.store.records import ChatSettings
from loadstone.errors import LoadstoneError
from loadstone.models.model import Model
from loadstone.shared import SharedState
from loadstone.softprompts.mixing import STRONGEST, bad_strength, names_in
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.ui.controls import name_list, or_none, slider
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import Updates, panel

_NONE = ChatSettings()


class MixControls:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        chosen = name_list("Soft prompt", "soft-prompt", value="")
        self._about = panel("soft-prompt-about")
        with gr.Column(elem_id="soft-prompt-mix"):  # the styles show it while `_about` describes a soft prompt
            strength = slider("Strength", 0, STRONGEST, 0.05, _NONE.strength, elem_id="strength")
            steering = slider("Steering", -STRONGEST, STRONGEST, 0.05, _NONE.strength, elem_id="steering")
            with gr.Accordion("Blend and stack", open=False, elem_id="blend-and-stack"):
                blend_with = name_list("Blend with", "blend-with", value="")
                blend = slider("Its share", 0, 1, 0.05, _NONE.blend, elem_id="blend")
                stacked = name_list("Stack after it", "stacked", value=[], multiselect=True)
        self._lists = {"soft_prompt": chosen, "blend_with": blend_with, "stacked": stacked}
        self._controls: dict[str, Any] = {**self._lists, "strength": strength, "blend": blend, "steering": steering}
        self.inputs, self.outputs = set(self._controls.values()), {*self._controls.values(), self._about}

    def read(self, values: Updates) -> dict[str, Any]:
        chosen = {name: values[control] for name, control in self._controls.items()}
        if not all(isinstance(chosen[name], int | float) for name in ("strength", "blend", "steering")):
            raise LoadstoneError("The soft prompt's strength, steering and share each need a number.")
        chosen |= {name: chosen[name] or getattr(_NONE, name) for name in self._lists}
        if not 0 <= chosen["strength"] <= STRONGEST:
            raise bad_strength(chosen["strength"])
        steering, known = chosen.pop("steering"), self._known()
        used = [known[name] for name in (chosen["soft_prompt"], *chosen["stacked"]) if name in known]
        # A deep prefix has no strength but 1.
        own = {one.name: 1.0 if one.kv_shape else steering for one in used if not one.is_shallow}
        chosen["strengths"] = {name: value for name, value in own.items() if value != chosen["strength"]}
        replace(_NONE, **chosen).mix  # noqa: B018 (raises on a value out of range)
        return chosen

    def show(self, settings: ChatSettings) -> Updates:
        updates, now = self._choices(), self._shared.soft_prompts.current_name  # one may have been renamed
        names = {"soft_prompt": now(settings.soft_prompt), "blend_with": now(settings.blend_with)}
        shown = vars(settings) | names | {"stacked": [*map(now, settings.stacked)]}
        vectors = [name for name, prompt in self._known().items() if prompt.is_control_vector]
        shown["steering"] = next((part.strength for part in settings.mix if now(part.name) in vectors), _NONE.strength)
        for name, control in self._controls.items():
            updates[control] = updates.get(control, gr.update()) | {"value": shown[name]}
        return updates | {self._about: self._described(settings)}

    def refresh(self, values: Updates, stored: ChatSettings) -> Updates:
        """For when the model or the folder of soft prompts has changed."""
        if not values[self._lists["soft_prompt"]]:
            return self._choices()
        try:
            return self._choices() | {self._about: self._described(replace(stored, **self.read(values)))}
        except LoadstoneError:
            return self._choices()

    def checked(self, values: Updates, before: ChatSettings) -> Updates:
        """A name that cannot be used is refused as it is chosen: its control goes back, and the reason shows."""
        updates: Updates = {}
        problems = []
        for name, control in self._lists.items():
            added = [one for one in _names(values[control]) if one not in _names(getattr(before, name))]
            alone = [ChatSettings(soft_prompt=one, model=before.model) for one in added]
            if refused := [why for one in alone if (why := self._problem(one))]:
                problems += refused
                updates[control] = getattr(before, name)
        try:
            about = self._described(replace(before, **self.read(values | updates)))
        except LoadstoneError:  # saving says why, and puts the sliders back
            about = self._described(before)
        return updates | {self._about: about + fragment("common.outcome", notes=(), problems=problems[:1])}

    def _known(self) -> dict[str, SoftPrompt]:
        return {entry.name: entry.prompt for entry in self._shared.soft_prompts.entries() if entry.prompt}

    def _choices(self) -> Updates:
        names = self._shared.soft_prompts.names()
        return {
            control: gr.update(choices=names if name == "stacked" else or_none(names))
            for name, control in self._lists.items()
        }

    def _described(self, settings: ChatSettings) -> str:
        if not settings.mix:
            return ""
        shared, problem = self._shared, self._problem(settings)
        prompts = [] if problem else [shared.soft_prompts.get(name) for name in names_in(settings.mix)]
        warnings = [prompt.warning(model.name) for prompt in prompts] if (model := self._model(settings)) else []
        about = fragment("chat.soft_prompts", prompts=prompts, warnings=warnings, problem=problem)
        sliders = ["strength"] if problem or any(prompt.is_shallow for prompt in prompts) else []
        sliders += ["steering"] if any(prompt.is_control_vector for prompt in prompts) else []
        return about + fragment("control_vector.sliders", names=sliders)

    def _model(self, settings: ChatSettings) -> Model | None:
        return loaded_model(self._shared.selection, settings)

    def _problem(self, settings: ChatSettings) -> LoadstoneError | None:
        try:
            for name in names_in(settings.mix):
                self._shared.soft_prompts.get(name)
            if model := self._model(settings):
                self._shared.prompter.prompt_embeds(model, settings.mix)
        except LoadstoneError as error:
            return error
        return None


def _names(chosen: str | list[str] | None) -> list[str]:
    if isinstance(chosen, list):
        return chosen
    return [chosen] if chosen else []
