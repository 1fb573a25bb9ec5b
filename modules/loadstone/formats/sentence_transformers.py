"""Reads how a sentence-transformers folder gets from a text to its vector, or from a pair of texts to a score."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from loadstone.errors import BadFileError
from loadstone.files import parse_json, read_object, read_text
from loadstone.formats.tensors import TensorInfo
from loadstone.formats.weights import list_tensors

MODULES_FILE = "modules.json"
EncoderTask = Literal["embed", "rerank"]

# Each mode by its older switch, in the order in which several are joined.
_POOLING_SWITCHES = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken",
}  # fmt: skip
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_STEP_FOLDER = re.compile(r"[1-9]\d*_\w+")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Without a modules.json, only these are taken for embedding models.
_ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert", "nomic_bert")
_NO_LIMIT = 10**9  # tokenizers write 1e30 for that


@dataclass(frozen=True)
class Step:
    """One thing that is done to a pooled vector."""

    kind: Literal["dense", "layer_norm", "normalize", "logit_score"]
    weight: TensorInfo | None = None
    bias: TensorInfo | None = None
    names: tuple[str, str] = ("", "")  # of those two, in their files
    activation: str = "Identity"
    tokens: tuple[int, ...] = ()  # a logit_score's "yes" and, if it has one, its "no"


@dataclass(frozen=True)
class Recipe:
    """All that an embedding or rerank model does besides running its transformer."""

    task: EncoderTask
    pooling: tuple[str, ...] = ("mean",)  # several are joined end to end
    pools_prompt: bool = True
    steps: tuple[Step, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lowercase: bool = False
    has_own_head: bool = False  # the transformer itself gives a score
    pair_template: str = ""  # with {query} and {document} in it
    pair_jinja: str = ""  # or a chat template that has those two roles
    jinja_options: Mapping[str, Any] = field(default_factory=dict)
    second_segment: int = 0  # what is added to the ids of a pair's second text, where ids stand for token types too
    notes: tuple[str, ...] = ()


def is_step_folder(name: str) -> bool:
    """Such as 1_Pooling. It is a part of the model in the folder above it."""
    return bool(_STEP_FOLDER.fullmatch(name))


def step_files(names: Collection[str]) -> list[str]:
    """Of a repository's files, those in subfolders that a sentence-transformers model needs."""
    if MODULES_FILE not in names:
        return []
    wanted = []
    for folder in sorted({name.partition("/")[0] for name in names if "/" in name}):
        if is_step_folder(folder):
            weights = [path for file in _WEIGHT_FILES if (path := f"{folder}/{file}") in names]
            wanted += [path for path in [f"{folder}/config.json"] if path in names] + weights[:1]
    return wanted


def task_of_config(config: Mapping[str, Any]) -> EncoderTask | None:
    """As far as config.json alone tells."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if name.endswith("ForSequenceClassification"):
        labels = config.get("id2label")
        return "rerank" if (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1 else None
    is_bare = name.endswith("Model") and not name.endswith("LMHeadModel")
    return "embed" if is_bare and config.get("model_type") in _ENCODER_TYPES else None


def task_of(folder: Path, config: Mapping[str, Any]) -> EncoderTask | None:
    """None for any other model. It reads only the folder's own files, none in a subfolder."""
    if not (folder / MODULES_FILE).is_file():
        return task_of_config(config)
    kinds = [kind for kind, _ in _modules(folder)]
    if "LogitScore" in kinds or (kinds == ["Transformer"] and task_of_config(config) == "rerank"):
        return "rerank"
    if "Pooling" not in kinds:
        raise BadFileError(f"{MODULES_FILE} has no Pooling step, so it gives no one vector for a text. Choose another.")
    own = read_object(folder / "config_sentence_transformers.json", optional=True)
    return "rerank" if own.get("model_type") == "CrossEncoder" else "embed"


def longest_input(folder: Path, config: Mapping[str, Any], positions: int | None) -> int | None:
    """In tokens. `positions` is how many the transformer has."""
    if positions and config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        positions -= 2  # they count from past the padding token
    stated = read_object(folder / "sentence_bert_config.json", optional=True).get("max_seq_length")
    stated = stated or read_object(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return min((one for one in (stated, positions) if isinstance(one, int) and 0 < one < _NO_LIMIT), default=None)


def read_recipe(folder: Path, task: EncoderTask, tensors: Mapping[str, TensorInfo]) -> Recipe:
    """`tensors` are the transformer's."""
    if not (folder / MODULES_FILE).is_file():
        guess = f"It has no {MODULES_FILE} to say how it is pooled, so the mean of its tokens is taken."
        return Recipe(task, has_own_head=True) if task == "rerank" else Recipe(task, notes=(guess,))
    modules = _modules(folder)[1:]
    recipe = _with_inputs(Recipe(task, has_own_head=not modules), folder)
    for kind, path in modules:
        if kind == "Pooling":
            recipe = _with_pooling(recipe, _step_config(path))
        elif kind == "LogitScore":
            recipe = replace(recipe, pooling=("lasttoken",), steps=(_logit_score(path, tensors),))
        elif kind != "Dropout":
            recipe = replace(recipe, steps=(*recipe.steps, _step(kind, path)))
    return recipe


def dense_step(tensors: Mapping[str, TensorInfo], layer: str, activation: str = "Identity") -> Step:
    names = f"{layer}.weight", f"{layer}.bias"
    return Step("dense", tensors[names[0]], tensors.get(names[1]), names, activation)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    listed = parse_json(read_text(folder / MODULES_FILE), MODULES_FILE)
    if not (listed and isinstance(listed, list) and all(isinstance(one, dict) for one in listed)):
        raise BadFileError(f"{MODULES_FILE} must hold a list of the model's steps. Download it again.")
    modules = []
    for number, module in enumerate(listed):
        kind, path = str(module.get("type"))[:120], str(module.get("path") or "")
        is_known = kind.startswith("sentence_transformers.") and (short := kind.rpartition(".")[2]) in _MODULES
        if not is_known or (short == "Transformer") != (number == 0):
            raise BadFileError(f"{MODULES_FILE} has a step that Loadstone cannot run ({kind}). Try a GGUF of it.")
        if not (is_step_folder(path) if number else path in ("", ".")):
            raise BadFileError(
                f"{MODULES_FILE} has a step in an unusual place ('{path[:80]}'). Save the model again with "
                "sentence-transformers."
            )
        modules.append((short, folder / path))
    return modules


def _with_inputs(recipe: Recipe, folder: Path) -> Recipe:
    own = read_object(folder / "config_sentence_transformers.json", optional=True)
    listed = own["prompts"] if isinstance(own.get("prompts"), dict) else {}
    prompts = {name: text for name, text in listed.items() if isinstance(text, str)}
    transformer = read_object(folder / "sentence_bert_config.json", optional=True)
    processing = transformer.get("processing_kwargs")
    template, options = "", processing.get("chat_template") if isinstance(processing, dict) else None
    if "message" in (transformer.get("modality_config") or ()):
        if recipe.task == "embed":
            raise BadFileError("It reads its texts through a chat template, which Loadstone does only for rerankers.")
        file = folder / "chat_template.jinja"
        stated = (
            read_text(file) if file.is_file() else read_object(folder / "tokenizer_config.json").get("chat_template")
        )
        template = str(stated)
    return replace(
        recipe,
        prompts=prompts,
        default_prompt=prompts.get(str(own.get("default_prompt_name")), ""),
        lowercase=bool(transformer.get("do_lower_case")),
        pair_jinja=template,
        jinja_options=options if isinstance(options, dict) else {},
    )


def _with_pooling(recipe: Recipe, config: Mapping[str, Any]) -> Recipe:
    switched = [mode for switch, mode in _POOLING_SWITCHES.items() if config.get(f"pooling_mode_{switch}")]
    stated = config.get("pooling_mode") or switched or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if unknown := [mode for mode in modes if mode not in _POOLING_SWITCHES.values()]:
        raise BadFileError(f"It is pooled in a way that Loadstone does not know ({str(unknown[0])[:80]}).")
    return replace(recipe, pooling=modes, pools_prompt=config.get("include_prompt") is not False)


def _step(kind: str, folder: Path) -> Step:
    if kind == "Normalize":
        return Step("normalize")
    config = _step_config(folder)
    files = [path for name in _WEIGHT_FILES if (path := folder / name).is_file()]
    tensors, layer = list_tensors(files[:1]), "linear" if kind == "Dense" else "norm"
    if f"{layer}.weight" not in tensors:
        raise BadFileError(f"The weights in {folder.name} are missing. Download the model again: whole files are kept.")
    if kind == "LayerNorm":
        return replace(dense_step(tensors, layer), kind="layer_norm")
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    takes_pooled = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if activation not in _ACTIVATIONS or config.get("use_residual") or not takes_pooled:
        raise BadFileError(f"{folder.name} is a kind of Dense step that Loadstone cannot run. Choose another model.")
    return dense_step(tensors, layer, activation)


def _logit_score(folder: Path, tensors: Mapping[str, TensorInfo]) -> Step:
    config = _step_config(folder)
    tokens = tuple(token for key in ("true_token_id", "false_token_id") if (token := config.get(key)) is not None)
    heads = [name for end in ("lm_head.weight", "embed_tokens.weight") for name in tensors if name.endswith(end)]
    if not (heads and tokens and all(type(one) is int and 0 <= one < tensors[heads[0]].shape[0] for one in tokens)):
        raise BadFileError(f"{folder.name}/config.json names no token that this model can score. Download it again.")
    return Step("logit_score", tensors[heads[0]], names=(heads[0], ""), tokens=tokens)


def _step_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise BadFileError(f"{folder.name}/config.json is missing. Download the model again: whole files are kept.")
    return read_object(folder / "config.json")
