"""Extensions' logits hooks, as one reply meets them in the worker."""

import traceback

import numpy as np

from loadstone.engine.request import Request
from loadstone.engine.runtime import FloatArray
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.extension import Step
from loadstone.extension.script import describe, extension_in, import_script


class LogitsHooks:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self.failures: dict[str, str] = {}

    def apply(self, logits: FloatArray, keys: list[int]) -> FloatArray:
        """An extension that fails leaves the scores as they were, from then on."""
        request = self._request
        for script in request.scripts:
            if script.name not in self.failures:
                step, changed = Step(request.tokens, keys[request.length :], self._tokenizer.split), logits.copy()
                try:
                    for hook in extension_in(import_script(script)).hooks.logits:
                        changed = np.asarray(hook(changed, step), np.float32)
                        if changed.shape != logits.shape or not np.isfinite(changed.max()):
                            raise ValueError("it must return a score for each token: some finite, and none NaN or inf")
                    logits = changed
                except (Exception, SystemExit) as error:
                    traceback.print_exc()
                    self.failures[script.name] = describe(error)
        return logits
