"""GPT-2."""

from loadstone.formats.mapping.rules import Config, GgufMapping, Metadata, TensorRule


def map_gpt2(config: Config) -> GgufMapping:
    vocabulary, width, positions = (config.size(key) for key in ("vocab_size", "n_embd", "n_positions"))
    layers, inner = config.layers("n_layer"), config.size("n_inner", 4 * width)
    config.expect("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.expect("scale_attn_weights", True)
    config.expect("scale_attn_by_inverse_layer_idx", False)
    config.expect("add_cross_attention", False)
    config.ignore("n_ctx", "reorder_and_upcast_attn", "_num_labels", "id2label", "label2id")
    config.ignore(*(f"summary_{key}" for key in ("activation", "first_dropout", "proj_to_labels", "type", "use_proj")))

    prefix = "" if "wte.weight" in config.tensors else "transformer."
    rules = [
        TensorRule(f"{prefix}wte.weight", "token_embd.weight", (vocabulary, width)),
        TensorRule(f"{prefix}wpe.weight", "position_embd.weight", (positions, width)),
    ]

    def add(source: str, target: str, *shape: int) -> None:
        rules.append(TensorRule(f"{prefix}{source}.weight", f"{target}.weight", shape, transposed=len(shape) == 2))
        rules.append(TensorRule(f"{prefix}{source}.bias", f"{target}.bias", shape[:1]))

    for layer in range(layers):
        for source, target, *shape in (
            ("ln_1", "attn_norm", width),
            ("attn.c_attn", "attn_qkv", 3 * width, width),
            ("attn.c_proj", "attn_output", width, width),
            ("ln_2", "ffn_norm", width),
            ("mlp.c_fc", "ffn_up", inner, width),
            ("mlp.c_proj", "ffn_down", width, inner),
        ):
            add(f"h.{layer}.{source}", f"blk.{layer}.{target}", *shape)
    add("ln_f", "output_norm", width)
    if not config.get("tie_word_embeddings", True) or "lm_head.weight" in config.tensors:
        rules.append(TensorRule("lm_head.weight", "output.weight", (vocabulary, width)))
    metadata: Metadata = {
        "vocab_size": vocabulary,
        "context_length": positions,
        "embedding_length": width,
        "feed_forward_length": inner,
        "block_count": layers,
        "attention.head_count": config.size("n_head"),
        "attention.layer_norm_epsilon": float(config.get("layer_norm_epsilon", 1e-5)),
    }
    return GgufMapping("gpt2", metadata, rules)
