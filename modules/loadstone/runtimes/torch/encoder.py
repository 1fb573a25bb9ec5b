"""An embedding or rerank model in transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from loadstone.engine.encoding.encoder import TORCH_STEPS, Tokens
from loadstone.engine.runtime import FloatArray, RuntimeFacts
from loadstone.errors import LoadError
from loadstone.formats.sentence_transformers import Recipe
from loadstone.process.oom import explaining_oom
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.loading import choose_device
from loadstone.tasks import Report
from loadstone.units import format_names

_MOST_INPUTS = 512


class TorchEncoder:
    pads = True

    def __init__(self, config: TorchConfig, recipe: Recipe, report: Report) -> None:
        torch.set_num_threads(config.threads)
        self._device, device_name, notes = choose_device(config, config.placement.main)
        on_cpu, self._has_own_head = self._device.type == "cpu", recipe.has_own_head
        report("Reading the weights", None)
        try:
            with explaining_oom():
                self._model = _load(config, recipe, config.cpu_dtype if on_cpu else config.dtype).to(self._device)
                self.tokenizer = AutoTokenizer.from_pretrained(
                    config.tokenizer.folder, trust_remote_code=config.trust_remote_code
                ).backend_tokenizer
        except LoadError:
            raise
        except Exception as error:  # transformers raises whatever its many classes do
            raise LoadError(_explained(error)) from None
        own = self._model.config.get_text_config()
        self._padding = getattr(own, "pad_token_id", None)
        self._has_types = getattr(own, "type_vocab_size", 0) > 1
        self.facts = RuntimeFacts(
            device=device_name,
            context_length=config.context_length,
            # A decoder's own head finds each input's last token by the padding.
            sequences=1 if self._has_own_head and self._padding is None else _MOST_INPUTS,
            step_tokens=TORCH_STEPS["cpu" if on_cpu else "gpu"],
            vocab_size=self._model.get_input_embeddings().num_embeddings,
            hidden_size=0,
            notes=notes,
        )

    @torch.inference_mode()
    def run(self, batch: Sequence[Tokens]) -> list[FloatArray]:
        lengths = np.array([len(one.ids) for one in batch])
        positions = np.arange(lengths.max())
        mask = positions < lengths[:, None]
        ids = np.full(mask.shape, self._padding or 0)
        ids[mask] = np.concatenate([one.ids for one in batch])
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self._has_types:
            inputs["token_type_ids"] = mask & (positions >= np.array([[one.second] for one in batch]))
        outputs = self._model(**{name: torch.from_numpy(one).to(self._device).long() for name, one in inputs.items()})
        if self._has_own_head:
            return list(outputs.logits.cpu().float().numpy()[:, None])
        states = outputs[0].cpu().float().numpy()
        return [own[:length] for own, length in zip(states, lengths, strict=True)]


def _load(config: TorchConfig, recipe: Recipe, dtype: str) -> Any:
    trust = config.trust_remote_code
    # A config can name kernels for transformers to fetch and run.
    own = AutoConfig.from_pretrained(config.folder, trust_remote_code=trust, attn_implementation=None)
    own.get_text_config().use_cache = False
    kind: Any = AutoModelForSequenceClassification if recipe.has_own_head else AutoModel
    if own.model_type in ("t5", "mt5", "umt5"):  # only their encoders are saved
        kind = getattr(transformers, f"{own.model_type.upper()}EncoderModel")
    model, outcome = kind.from_pretrained(
        config.folder, config=own, dtype=getattr(torch, dtype), trust_remote_code=trust, output_loading_info=True
    )
    # transformers would fill them with random numbers. BERT's pooler serves only its own heads.
    if missing := sorted(name for name in outcome["missing_keys"] if not name.startswith("pooler.")):
        raise LoadError(f"The weights in {config.folder.name} lack {format_names(missing, 3)}. Download it again.")
    return model.eval()


def _explained(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return (
            "This model needs to run Python code from its own folder. If you trust its author, start Loadstone "
            "with --trust-remote-code. Or try a GGUF of it."
        )
    return f"transformers cannot load it ({' '.join(str(error).split())[:300]}). Try a GGUF of it."
