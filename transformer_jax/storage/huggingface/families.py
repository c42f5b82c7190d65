"""Each family as data: how its settings and its tensors are named. The same tables serve import and export."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    model_type: str
    architectures: tuple[str, ...]  # exports name the first
    fixed: dict[str, Any]  # the fields of ModelConfig that all its models share
    settings: dict[str, tuple[str, Any]]  # key in config.json: (field of ModelConfig, value when the key is absent)
    required: dict[str, Any]  # keys of which we have only the default value
    # Our module or array: theirs, with {} for the layer. Modules with one name are joined along their outputs.
    names: dict[str, str]
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # other keys that overrule those of `settings`
    prefix: str = ""  # files saved without a head lack it
    copies: dict[str, str] = dataclasses.field(default_factory=dict)  # tensors that some files hold twice
    unused: str = ""  # a pattern for tensors that play no part in the logits, or that we compute
    transposed: bool = True  # torch's Linear is [out, in]; GPT-2's Conv1D is [in, out], as ours is


def _layers(stack: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{stack}/layers/{ours}": f"{theirs}.{{}}.{name}" for ours, name in names.items()}


def _attention(ours: str, theirs: str, parts: str = "q_proj k_proj v_proj out_proj") -> dict[str, str]:
    pairs = zip(("query", "key", "value", "out"), parts.split(), strict=True)
    return {f"{ours}/{part}": f"{theirs}.{name}" for part, name in pairs}


GPT2 = Family(
    name="GPT-2",
    model_type="gpt2",
    architectures=("GPT2LMHeadModel", "GPT2Model"),
    fixed={"kind": "decoder", "positions": "learned", "pre_norm": True, "scale_embeddings": False},
    settings={
        "vocab_size": ("vocab_size", 50257),
        "n_positions": ("max_length", 1024),
        "n_embd": ("width", 768),
        "n_layer": ("decoder_layers", 12),
        "n_head": ("heads", 12),
        "n_inner": ("ff_width", lambda fields: 4 * fields["width"]),
        "activation_function": ("activation", "gelu_new"),
        "layer_norm_epsilon": ("norm_epsilon", 1e-5),
        "resid_pdrop": ("dropout", 0.1),
        "embd_pdrop": ("dropout", 0.1),
        "attn_pdrop": ("attention_dropout", 0.1),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    names={
        "embedding/tokens": "transformer.wte.weight",
        "embedding/positions": "transformer.wpe.weight",
        **_layers(
            "decoder",
            "transformer.h",
            {
                **_attention("attention", "attn", "c_attn c_attn c_attn c_proj"),
                "attention_norm": "ln_1",
                "feed_forward/up": "mlp.c_fc",
                "feed_forward/down": "mlp.c_proj",
                "feed_forward_norm": "ln_2",
            },
        ),
        "decoder/final_norm": "transformer.ln_f",
        "head/unembedding": "lm_head.weight",
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    prefix="transformer.",
    unused=r"\.attn\.(masked_)?bias$",
    transposed=False,
)

LLAMA = Family(
    name="Llama",
    model_type="llama",
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    fixed={
        "kind": "decoder",
        "positions": "rope",
        "norm": "rms",
        "pre_norm": True,
        "gated": True,
        "scale_embeddings": False,
        "dropout": 0.0,
    },
    settings={
        "vocab_size": ("vocab_size", 32000),
        "max_position_embeddings": ("max_length", 2048),
        "hidden_size": ("width", 4096),
        "num_hidden_layers": ("decoder_layers", 32),
        "num_attention_heads": ("heads", 32),
        "num_key_value_heads": ("kv_heads", None),
        "head_dim": ("head_dim", None),
        "intermediate_size": ("ff_width", 11008),
        "hidden_act": ("activation", "silu"),
        "rms_norm_eps": ("norm_epsilon", 1e-6),
        "rope_theta": ("rope_base", 10_000.0),
        "attention_bias": ("use_bias", False),
        "mlp_bias": ("use_bias", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "tie_word_embeddings": ("tie_embeddings", False),
    },
    required={"rope_interleaved": False, "partial_rotary_factor": 1.0},
    names={
        "embedding/tokens": "model.embed_tokens.weight",
        **_layers(
            "decoder",
            "model.layers",
            {
                **_attention("attention", "self_attn", "q_proj k_proj v_proj o_proj"),
                "attention_norm": "input_layernorm",
                "feed_forward/gate": "mlp.gate_proj",
                "feed_forward/up": "mlp.up_proj",
                "feed_forward/down": "mlp.down_proj",
                "feed_forward_norm": "post_attention_layernorm",
            },
        ),
        "decoder/final_norm": "model.norm",
        "head/unembedding": "lm_head.weight",
    },
    prefix="model.",
    unused=r"\.rotary_emb\.inv_freq$",
)

BERT = Family(
    name="BERT",
    model_type="bert",
    architectures=("BertForMaskedLM", "BertForPreTraining"),
    fixed={
        "kind": "encoder",
        "positions": "learned",
        "scale_embeddings": False,
        "embedding_norm": True,
        "head": "transform",
        "output_bias": True,
    },
    settings={
        "vocab_size": ("vocab_size", 30522),
        "max_position_embeddings": ("max_length", 512),
        "type_vocab_size": ("token_types", 2),
        "hidden_size": ("width", 768),
        "num_hidden_layers": ("encoder_layers", 12),
        "num_attention_heads": ("heads", 12),
        "intermediate_size": ("ff_width", 3072),
        "hidden_act": ("activation", "gelu"),
        "layer_norm_eps": ("norm_epsilon", 1e-12),
        "hidden_dropout_prob": ("dropout", 0.1),
        "attention_probs_dropout_prob": ("attention_dropout", 0.1),
    },
    required={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    names={
        "embedding/tokens": "bert.embeddings.word_embeddings.weight",
        "embedding/positions": "bert.embeddings.position_embeddings.weight",
        "embedding/types": "bert.embeddings.token_type_embeddings.weight",
        "embedding/norm": "bert.embeddings.LayerNorm",
        **_layers(
            "encoder",
            "bert.encoder.layer",
            {
                **_attention("attention", "attention", "self.query self.key self.value output.dense"),
                "attention_norm": "attention.output.LayerNorm",
                "feed_forward/up": "intermediate.dense",
                "feed_forward/down": "output.dense",
                "feed_forward_norm": "output.LayerNorm",
            },
        ),
        "head/transform": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/bias": "cls.predictions.bias",
    },
    prefix="bert.",
    copies={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    unused=r"pooler\.|seq_relationship\.|\.position_ids$",
)

_MARIAN_LAYER = {
    **_attention("attention", "self_attn"),
    "attention_norm": "self_attn_layer_norm",
    **_attention("cross_attention", "encoder_attn"),
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward/up": "fc1",
    "feed_forward/down": "fc2",
    "feed_forward_norm": "final_layer_norm",
}

MARIAN = Family(
    name="Marian",
    model_type="marian",
    architectures=("MarianMTModel",),
    fixed={"kind": "encoder-decoder", "output_bias": True},
    settings={
        "vocab_size": ("vocab_size", 58101),
        "decoder_vocab_size": ("vocab_size", lambda fields: fields["vocab_size"]),
        "max_position_embeddings": ("max_length", 1024),
        "d_model": ("width", 1024),
        "encoder_layers": ("encoder_layers", 12),
        "decoder_layers": ("decoder_layers", 12),
        "encoder_attention_heads": ("heads", 16),
        "decoder_attention_heads": ("heads", 16),
        "encoder_ffn_dim": ("ff_width", 4096),
        "decoder_ffn_dim": ("ff_width", 4096),
        "activation_function": ("activation", "gelu"),
        "scale_embedding": ("scale_embeddings", False),
        "decoder_start_token_id": ("start_token", 58100),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
    },
    required={
        "share_encoder_decoder_embeddings": True,
        "tie_word_embeddings": True,
        "static_position_embeddings": True,
        "normalize_before": False,
        "normalize_embedding": False,
        "add_final_layer_norm": False,
    },
    names={
        "embedding/tokens": "model.shared.weight",
        **_layers("encoder", "model.encoder.layers", _MARIAN_LAYER),
        **_layers("decoder", "model.decoder.layers", _MARIAN_LAYER),
        "head/bias": "final_logits_bias",
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
    copies=dict.fromkeys(
        ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"),
        "model.shared.weight",
    ),
    unused=r"\.embed_positions\.weight$",
)


def _t5_stack(stack: str, feed_forward: str) -> dict[str, str]:
    layer = {
        **_attention("attention", "layer.0.SelfAttention", "q k v o"),
        "attention_norm": "layer.0.layer_norm",
        **_attention("cross_attention", "layer.1.EncDecAttention", "q k v o"),
        "cross_attention_norm": "layer.1.layer_norm",
        "feed_forward/gate": f"{feed_forward}.DenseReluDense.wi_0",
        "feed_forward/up": f"{feed_forward}.DenseReluDense.wi{{gated}}",  # wi, or wi_1 beside a gate
        "feed_forward/down": f"{feed_forward}.DenseReluDense.wo",
        "feed_forward_norm": f"{feed_forward}.layer_norm",
    }
    return {
        **_layers(stack, f"{stack}.block", layer),
        f"{stack}/relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        f"{stack}/final_norm": f"{stack}.final_layer_norm",
    }


T5 = Family(
    name="T5",
    model_type="t5",
    architectures=("T5ForConditionalGeneration", "T5WithLMHeadModel"),
    fixed={
        "kind": "encoder-decoder",
        "positions": "relative",
        "norm": "rms",
        "pre_norm": True,
        "use_bias": False,
        "attention_scale": 1.0,
        "scale_embeddings": False,
    },
    settings={
        "vocab_size": ("vocab_size", 32128),
        "n_positions": ("max_length", 512),
        "d_model": ("width", 512),
        "num_layers": ("encoder_layers", 6),
        "num_decoder_layers": ("decoder_layers", lambda fields: fields["encoder_layers"]),
        "num_heads": ("heads", 8),
        "d_kv": ("head_dim", 64),
        "d_ff": ("ff_width", 2048),
        "dense_act_fn": ("activation", "relu"),
        "is_gated_act": ("gated", False),
        "layer_norm_epsilon": ("norm_epsilon", 1e-6),
        "relative_attention_num_buckets": ("relative_buckets", 32),
        "relative_attention_max_distance": ("relative_max_distance", 128),
        "decoder_start_token_id": ("start_token", 0),
        "dropout_rate": ("dropout", 0.1),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    required={},
    names={
        "embedding/tokens": "shared.weight",
        **_t5_stack("encoder", "layer.1"),
        **_t5_stack("decoder", "layer.2"),
        "head/unembedding": "lm_head.weight",
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    copies=dict.fromkeys(("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"), "shared.weight"),
    unused=r"EncDecAttention\.relative_attention_bias\.",
)

FAMILIES = (GPT2, LLAMA, BERT, MARIAN, T5)
