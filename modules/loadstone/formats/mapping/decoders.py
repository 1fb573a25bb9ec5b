"""Llama, and the architectures that vary it."""

from collections.abc import Callable
from dataclasses import replace

from loadstone.formats.mapping.rope import Rope, map_rope, rope_settings
from loadstone.formats.mapping.rules import Config, GgufMapping, Metadata, TensorRule, UnmappableError

_LLAMA_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
# Configs of Gemma 3 with vision leave out whatever has these values.
_GEMMA3_DEFAULTS = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4}


class _Decoder:
    """Collects the rules of one model."""

    def __init__(self, config: Config, *, head_size: int | None = None, prefix: str = "", gemma: bool = False) -> None:
        self.config, self._prefix, self._gemma = config, prefix, gemma
        self.hidden_size, self.inner = config.size("hidden_size"), config.size("intermediate_size")
        self.layers, self.heads = config.layers("num_hidden_layers"), config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", head_size or self.hidden_size // self.heads)
        self._table = config.size("vocab_size"), self.hidden_size
        self.rules = [TensorRule(f"{prefix}model.embed_tokens.weight", "token_embd.weight", self._table)]
        if not gemma:
            config.expect("hidden_act", "silu")

    def norms(self, names: dict[str, str], size: int) -> None:
        for source, target in names.items():
            self._each_layer(TensorRule(f"{source}.weight", f"{target}.weight", (size,), plus_one=self._gemma))

    def linear(self, source: str, target: str, outputs: int, inputs: int, bias: bool = False, rotary: int = 0) -> None:
        self._each_layer(TensorRule(f"{source}.weight", f"{target}.weight", (outputs, inputs), rotary))
        if bias:
            self._each_layer(TensorRule(f"{source}.bias", f"{target}.bias", (outputs,), rotary))

    def attention(self, *, bias: bool = False, output_bias: bool = False, permuted: bool = False) -> None:
        for letter, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            rotary = heads if permuted and letter != "v" else 0
            self.linear(
                f"self_attn.{letter}_proj", f"attn_{letter}", heads * self.head_size, self.hidden_size, bias, rotary
            )
        self.linear("self_attn.o_proj", "attn_output", self.hidden_size, self.heads * self.head_size, output_bias)

    def mlp(self, bias: bool = False) -> None:
        self.linear("mlp.gate_proj", "ffn_gate", self.inner, self.hidden_size, bias)
        self.linear("mlp.up_proj", "ffn_up", self.inner, self.hidden_size, bias)
        self.linear("mlp.down_proj", "ffn_down", self.hidden_size, self.inner, bias)

    def rope(self, *kinds: str) -> Rope:
        return map_rope(rope_settings(self.config), self.config, self.head_size, 10000.0, kinds)

    def require_even_heads(self) -> None:
        if self.heads * self.head_size != self.hidden_size:
            raise UnmappableError("its heads do not add up to its width, as llama.cpp needs for this architecture")

    def finish(self, architecture: str, rope: Rope, epsilon: float = 1e-6, window: int | None = None) -> GgufMapping:
        """`window` is a sliding window that llama.cpp does not apply to this architecture."""
        config, head = self.config, f"{self._prefix}lm_head.weight"
        norm = TensorRule(
            f"{self._prefix}model.norm.weight", "output_norm.weight", (self.hidden_size,), plus_one=self._gemma
        )
        self.rules.append(norm)
        tied = config.get("tie_word_embeddings", self._gemma)
        if self._gemma and not tied:
            raise UnmappableError("its output head is not tied to its embeddings")
        if not self._gemma and (head in config.tensors or not tied):
            self.rules.append(TensorRule(head, "output.weight", self._table))
        metadata: Metadata = {
            "vocab_size": self._table[0],
            "context_length": config.size("max_position_embeddings", 131072 if self._gemma else 2048),
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.inner,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", epsilon)),
        }
        limits = [rope.holds_up_to, (int(window), "llama.cpp does not apply its sliding window") if window else None]
        holds_up_to = min(filter(None, limits), default=None)
        unused = (head,) if self._gemma else ()
        return GgufMapping(architecture, metadata | rope.metadata, self.rules, rope.computed, holds_up_to, unused)

    def _each_layer(self, rule: TensorRule) -> None:
        self.rules += [
            replace(rule, source=f"{self._prefix}model.layers.{n}.{rule.source}", target=f"blk.{n}.{rule.target}")
            for n in range(self.layers)
        ]


def _llama(config: Config) -> GgufMapping:
    model, bias = _Decoder(config), bool(config.get("attention_bias"))
    config.expect("rope_interleaved", False)
    config.expect("sliding_window", None)
    model.norms(_LLAMA_NORMS, model.hidden_size)
    model.attention(bias=bias, output_bias=bias, permuted=True)
    model.mlp(bool(config.get("mlp_bias")))
    return model.finish("llama", model.rope("linear", "dynamic", "llama3", "yarn"))


def _mistral(config: Config) -> GgufMapping:
    model = _Decoder(config)
    config.expect("attention_bias", False)
    model.norms(_LLAMA_NORMS, model.hidden_size)
    model.attention(permuted=True)
    model.mlp()
    rope = model.rope("linear", "dynamic", "llama3", "yarn")
    return model.finish("llama", rope, window=config.get("sliding_window", 4096))


def _qwen(config: Config) -> GgufMapping:
    third = config.get("model_type") == "qwen3"
    model = _Decoder(config, head_size=128 if third else None)
    config.expect("use_sliding_window", False)
    config.expect("use_mrope", False)
    config.expect("layer_types", None, ["full_attention"] * model.layers)
    config.ignore("sliding_window", "max_window_layers")
    model.norms(_LLAMA_NORMS, model.hidden_size)
    if third:
        config.expect("attention_bias", False)
        model.norms(_HEAD_NORMS, model.head_size)
    else:
        model.require_even_heads()
    model.attention(bias=not third)
    model.mlp()
    return model.finish("qwen3" if third else "qwen2", model.rope("linear", "yarn"))


def _phi3(config: Config) -> GgufMapping:
    model = _Decoder(config)
    model.require_even_heads()
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        config.expect(key, False)
    config.ignore("full_attn_mod", "interpolate_factor")  # Phi-4-mini's config has them, and its code does not
    model.norms(_LLAMA_NORMS, model.hidden_size)
    model.linear(
        "self_attn.qkv_proj", "attn_qkv", model.hidden_size + 2 * model.kv_heads * model.head_size, model.hidden_size
    )
    model.linear("self_attn.o_proj", "attn_output", model.hidden_size, model.hidden_size)
    model.linear("mlp.gate_up_proj", "ffn_up", 2 * model.inner, model.hidden_size)
    model.linear("mlp.down_proj", "ffn_down", model.hidden_size, model.inner)
    config.ignore("original_max_position_embeddings")
    return model.finish("phi3", model.rope("longrope", "partial"), 1e-5, config.get("sliding_window"))


def _gemma(config: Config, period: int, prefix: str = "") -> tuple[_Decoder, Metadata]:
    """What Gemma 2 and 3 share. Every `period`th layer sees the whole context."""
    model = _Decoder(config, head_size=256, prefix=prefix, gemma=True)
    kinds = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(model.layers)]
    config.expect("layer_types", None, kinds)
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("attention_bias", False)
    config.expect("use_bidirectional_attention", None, False)
    config.ignore("hidden_act", "sliding_window_size")
    model.norms(_GEMMA_NORMS, model.hidden_size)
    model.attention()
    model.mlp()
    # llama.cpp infers the attention's scale from the model's size. Rope's own factor, which queries and keys both get,
    # makes up any difference.
    is_27b = model.layers == (46 if config.get("model_type") == "gemma2" else 62)
    assumed = model.hidden_size // model.heads if is_27b else model.head_size
    return model, {
        "attention.sliding_window": config.size("sliding_window", 4096),
        "attention.sliding_window_pattern": period,
        "rope.scaling.attn_factor": float((assumed / config.get("query_pre_attn_scalar", 256)) ** 0.25),
    }


def _gemma2(config: Config) -> GgufMapping:
    model, metadata = _gemma(config, 2)
    for key, default in (("attn_logit_softcapping", 50), ("final_logit_softcapping", 30)):
        metadata[key] = float(config.get(key, default))
    rope = model.rope()
    rope.metadata |= metadata | {"rope.freq_base_swa": rope.metadata["rope.freq_base"]}
    return model.finish("gemma2", rope)


def _gemma3(config: Config, prefix: str = "") -> GgufMapping:
    kinds = config.get("layer_types") or []
    stated = config.size("sliding_window_pattern", config.size("_sliding_window_pattern", 6))
    model, metadata = _gemma(config, kinds.index("full_attention") + 1 if "full_attention" in kinds else stated, prefix)
    config.expect("attn_logit_softcapping", None)
    metadata["final_logit_softcapping"] = float(config.get("final_logit_softcapping") or 0)
    model.norms(_HEAD_NORMS, model.head_size)
    settings = rope_settings(config)
    local_base = config.get("rope_local_base_freq", 10000.0)
    local = map_rope(
        {"rope_theta": local_base, **settings.get("sliding_attention", {})}, config, model.head_size, 0, ()
    )
    rope = map_rope(settings.get("full_attention", settings), config, model.head_size, 1e6, ("linear",))
    rope.metadata |= metadata | {"rope.freq_base_swa": local.metadata["rope.freq_base"]}
    return model.finish("gemma3", rope)


def _gemma3_with_vision(config: Config) -> GgufMapping:
    """Its text model alone."""
    config.ignore("vision_config", "boi_token_index", "eoi_token_index", "image_token_index", "mm_tokens_per_image")
    config.expect("tie_word_embeddings", True)
    text = Config(_GEMMA3_DEFAULTS | config.get("text_config"), config.tensors)
    if "language_model.model.norm.weight" not in config.tensors:
        raise UnmappableError("its tensors are not named as Gemma 3's usually are")
    mapping = _gemma3(text, "language_model.")
    text.finish()
    return replace(mapping, unused_prefixes=(*mapping.unused_prefixes, "vision_tower.", "multi_modal_projector."))


DECODERS: dict[str, Callable[[Config], GgufMapping]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": _gemma3_with_vision,
}
