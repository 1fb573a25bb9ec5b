"""Where what a run has learnt goes: to the library of soft prompts, or to the folder of LoRAs."""

import time
from contextlib import suppress
from dataclasses import dataclass

from loadstone import __version__
from loadstone.engine.kv_prefix import KvShape
from loadstone.errors import LoadstoneError
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.soft_prompt import FloatArray, SoftPrompt
from loadstone.training.lora_files import LoraFolder
from loadstone.training.options import Kind
from loadstone.training.runs import Run


@dataclass(frozen=True)
class Results:
    library: SoftPromptLibrary
    loras: LoraFolder

    def check_free(self, name: str, kind: Kind) -> None:
        (self.loras if kind == "lora" else self.library).check_free(name)

    def has(self, run: Run) -> bool:
        """Whether what the run saved is still there. It may have been removed, and its name reused."""
        if not run.saved_as:
            return False
        if run.kind == "lora":
            return self.loras.run_of(run.saved_as) == run.id
        try:
            return self.library.get(run.saved_as).provenance.get("run") == run.id
        except LoadstoneError:
            return False

    def publish(self, run: Run, values: FloatArray, step: int, loss: float) -> None:
        """In the place of what the same run saved before."""
        if run.lora:
            name = run.saved_as if self.has(run) else run.name
            run.saved_as = self.loras.save(name, run.lora, values, run.model, run.id)
            return
        name = run.name
        with suppress(LoadstoneError):
            if self.has(run):
                name = self.library.current_name(run.saved_as)  # it may have been renamed since
                self.library.remove(run.saved_as)
        run.saved_as = ""
        run.saved_as = self.library.add(_soft_prompt(name, run, values, step, loss))


def _soft_prompt(name: str, run: Run, values: FloatArray, step: int, loss: float) -> SoftPrompt:
    settings = {key: value for key, value in run.options.items() if key not in ("author", "description")}
    provenance = {
        "made_by": f"Loadstone {__version__}",
        "date": time.strftime("%Y-%m-%d"),
        "run": run.id,
        "method": run.method,
        "data": run.source,
        "route": run.route,
        "options": settings | {"learning_rate": run.learning_rate},
        "step": step,
        "held_out_loss": loss,
        "held_out_loss_without": run.loss_without,
    }
    about = run.options.get("description") or {
        "system prompt": f"Distilled from a system prompt of {run.prompt_tokens} tokens.",
        "document": f"Stands for {run.source}, which has {run.prompt_tokens:,} tokens.",
    }.get(run.method, f"Trained on {run.source}.")
    shape = KvShape(values.shape[1], *values.shape[3:]) if run.kind == "deep" else None
    author, rows = run.options.get("author", ""), values.reshape(len(values), -1)
    return SoftPrompt(name, rows, run.name, author, about, (run.model,), provenance, kv_shape=shape)
