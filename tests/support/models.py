"""Builds small models that the real libraries run. Nothing here uses Loadstone's own writers.

Libraries are imported where they are used, because tests/gpu runs with few of them.
"""

import io
import json
import pydoc_data.topics
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.data import TINY_LLAMA, copy_model, edit_json, read_json

END = 2
GREETING = "Good morning to you!!"  # what the zoo's greeter says


def scripted(folder, script, *, endless=False, slow=False, base=TINY_LLAMA):
    """A Llama that answers any prompt with `script` and then ends its turn.

    Each item is a token id, or a text that becomes a token of its own. The layers are zero, so the next token depends
    on the last one alone. A `slow` one has enough of those zeros to take some milliseconds over each token.
    """
    copy_model(folder, base)
    config, tokenizer = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    size, tokens = config["vocab_size"], []
    for item in script:
        if isinstance(item, str):
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
            tokenizer["added_tokens"].append({"id": size, "content": item, **flags})
            item, size = size, size + 1
        tokens.append(item)
    assert len(set(tokens)) == len(tokens) < 128
    inner = 2**16 if slow else 32
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    edit_json(folder / "config.json", vocab_size=size, intermediate_size=inner, max_position_embeddings=8192)

    weights = {}
    for name, values in load_file(folder / "model.safetensors").items():
        shape = (128, inner) if "down_proj" in name else (inner, 128) if ".mlp." in name else values.shape
        weights[name] = np.full(shape, "norm" in name, np.float16)
    embeddings, head = np.zeros((2, size, 128), np.float16)
    embeddings[:, 0] = 1
    for state, token in enumerate(tokens, 1):
        embeddings[token] = np.eye(128)[state]
    for state, following in enumerate([*tokens, tokens[0] if endless else END]):
        head[following, state] = 4
    weights |= {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_sentencepiece(folder):
    """The tiny Llama's weights, with only a tokenizer.model of the kind that Llama 2 has."""
    import sentencepiece

    copy_model(folder)
    for name in ("tokenizer.json", "special_tokens_map.json"):
        (folder / name).unlink()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(pydoc_data.topics.topics["class"].splitlines()), model_writer=model, model_type="bpe",
        vocab_size=512, byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        minloglevel=2,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"unk_token": "<unk>", "legacy": False}))
    return folder


def write_gguf(path, folder=TINY_LLAMA, *, split_after=0, kind=None):
    """A standalone GGUF of the tiny Llama, or of a folder of the same shape. `kind` is F16 unless given."""
    import gguf

    kind = gguf.GGMLQuantizationType.F16 if kind is None else kind
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=split_after)
    writer.add_block_count(2)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(128)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    (_add_pieces if (folder / "tokenizer.model").exists() else add_byte_pairs)(writer, folder)
    for name, values in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, 16, 128).transpose(0, 2, 1, 3).reshape(values.shape)
        own_kind = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        blocks = gguf.quantize(values.astype(np.float32), own_kind)
        writer.add_tensor(names.get_name(name, (".weight",)), blocks, raw_dtype=own_kind)
    return finish_gguf(writer, path)


def finish_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_byte_pairs(writer, folder):
    import gguf

    tokenizer, kinds = read_json(folder / "tokenizer.json"), gguf.TokenType
    model = tokenizer["model"]
    tokens = {number: (text, kinds.NORMAL) for text, number in model["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        tokens[token["id"]] = token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokens[number][0] for number in sorted(tokens)])
    writer.add_token_types([tokens[number][1] for number in sorted(tokens)])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(folder / "tokenizer_config.json")["chat_template"])


def _add_pieces(writer, folder):
    import gguf

    pieces, kinds = pieces_of(folder), gguf.TokenType
    tokens = range(pieces.vocab_size())
    tests = ((pieces.is_unknown, kinds.UNKNOWN), (pieces.is_control, kinds.CONTROL), (pieces.is_byte, kinds.BYTE))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(token) for token in tokens])
    writer.add_token_scores([pieces.get_score(token) for token in tokens])
    writer.add_token_types([next((kind for test, kind in tests if test(token)), kinds.NORMAL) for token in tokens])


def pieces_of(folder):
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def random_model(folder, model_type, *, dtype="float32", noise=0.08, **settings):
    """A seeded model that transformers builds and saves, with the tiny Llama's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
             "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
             "bos_token_id": 0, "eos_token_id": END, "pad_token_id": END}  # fmt: skip
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{k: v for k, v in (shape | settings).items() if v is not ...})
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Fresh norms are all ones, biases all zeros and attention nearly flat, which would hide a wrong mapping.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * noise
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    copy_tokenizer(folder)
    return folder


def copy_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAMA / name, folder)


def transformers_logprobs(model, tokens, **options):
    """The log-probability of each token after the first. `model` may be a folder."""
    import torch
    from transformers import AutoModelForCausalLM

    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype="float32", attn_implementation="eager", **options)
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logprobs = model.eval()(input_ids=ids).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
