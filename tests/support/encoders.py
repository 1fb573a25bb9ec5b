"""Embedding and rerank models, real and tiny, and what transformers makes of them."""

import json
import os
import shutil

import numpy as np
import torch
from huggingface_hub import snapshot_download

from tests.support.data import TINY_LLAMA, edit_json, read_json

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The spare key is under the blue flowerpot.",
    "Café owners in Århus pay 25% VAT — 東京 has none of that.",
    "Water the tomatoes every morning in July, and feed them once a week. " * 6,
    "Hi",
]
MINUTES = "\n\n".join(f"On day {day}, " + "the committee met and adjourned. " * 12 for day in range(12))


def link_model(model_dir, name):
    """By way of the Hugging Face cache."""
    snapshot = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"])
    shutil.copytree(snapshot, model_dir / name, copy_function=lambda old, new: os.symlink(os.path.realpath(old), new))
    return model_dir / name


def tiny_transformer(folder, model_type, kind="AutoModel", **settings):
    """Seeded. Its tokenizer is the tiny Llama's, and frames a text with the ids 0 and 2."""
    import tokenizers
    import transformers

    shape = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
             "num_attention_heads": 4, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 2,
             "pad_token_id": 1}  # fmt: skip
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(model_type, **shape | settings))
    with torch.no_grad():
        for parameter in model.parameters():  # fresh norms, biases and attention would hide a wrong mapping
            parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(TINY_LLAMA / "tokenizer.json"))
    first, last = tokenizer.id_to_token(0), tokenizer.id_to_token(2)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        [first, "$A", last], [first, "$A", last, last, "$B", last], [(first, 0), (last, 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return model.eval()


def add_modules(folder, *steps, **own):
    """Each step is its kind, its config and any tensors. `own` goes to config_sentence_transformers.json."""
    from safetensors.torch import save_file

    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *tensors) in enumerate(steps, 1):
        modules.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (path := folder / f"{number}_{kind}").mkdir()
        (path / "config.json").write_text(json.dumps(config))
        for one in tensors:
            save_file(one, path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(own))


def tiny_embedder(folder, **config):
    tiny_transformer(folder, "bert")
    add_modules(folder, ("Pooling", {"pooling_mode": "mean"}))
    edit_json(folder / "config.json", **config)
    return folder


@torch.no_grad()
def hidden_states(folder, texts, model=None):
    """One text at a time, so with no padding."""
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = model or AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts]


def mean_vectors(folder, texts):
    return torch.stack([states.mean(0) for states in hidden_states(folder, texts)]).numpy()


def cosines(first, second):
    first, second = np.asarray(first), np.asarray(second)
    assert first.shape == second.shape
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def write_bert_gguf(path, folder, pooling):
    """As llama.cpp's converter lays one out, with its WordPiece vocabulary."""
    import gguf
    from safetensors.numpy import load_file

    config, writer = read_json(folder / "config.json"), gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType[pooling])
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    words = [*read_json(folder / "tokenizer.json")["model"]["vocab"]]
    special = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    writer.add_token_list([w if w in special else w[2:] if w.startswith("##") else f"▁{w}" for w in words])
    writer.add_token_types([gguf.TokenType.CONTROL if w in special else gguf.TokenType.NORMAL for w in words])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    heads = {"pooler.dense": "cls", "classifier": "cls.output"} if pooling == "RANK" else {}
    for name, values in load_file(folder / "model.safetensors").items():
        layer, _, suffix = name.removeprefix("bert.").rpartition(".")
        if suffix != "position_ids" and (layer in heads or not layer.startswith("pooler")):
            writer.add_tensor(f"{heads.get(layer) or names.get_name(layer)}.{suffix}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
