"""What the families with a mixture of experts share: the router, the balancing loss and two layouts of tensors.

Published files have a tensor for each expert's matrix, and so do our exports. transformers 5 also reads and can write
one tensor for all of a layer's experts, in which the gate and up projections are joined.
"""

from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import FusedTensor, Json
from transformer_jax.storage.huggingface.families.llama import LlamaLike


class ExpertsLike(LlamaLike):
    """A Llama whose every feed-forward layer is a mixture."""

    mixture_name: ClassVar[str]  # their name for a layer's mixture
    projection_names: ClassVar[dict[str, str]]  # ours for an expert's matrices: theirs

    heads_must_divide_width = False
    nullable_keys = (*LlamaLike.nullable_keys, "sliding_window")

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        # Their balancing loss is one for all layers, and is `experts_per_token` at its best. Ours is 1 for each layer.
        coefficient = config_json.get("router_aux_loss_coef", 0.001)
        balancing_loss = coefficient * fields["experts_per_token"] / max(fields["decoder_layers"], 1)
        return super().derived_fields(config_json, fields) | {"balancing_loss": balancing_loss}

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        coefficient = config.balancing_loss * config.decoder_layers / config.experts_per_token
        return super().derived_keys(config, config_json) | {"router_aux_loss_coef": round(coefficient, 12)}

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        mixture = f"{self.prefix}layers.{{layer}}.{self.mixture_name}"
        names = super().tensor_names(config) | {"decoder/layers/feed_forward/router": f"{mixture}.gate.weight"}
        for ours, theirs in self.projection_names.items():
            names[f"decoder/layers/feed_forward/experts/{ours}"] = f"{mixture}.experts.{{expert}}.{theirs}"
        return names

    def fused_tensor(self, config: ModelConfig, name: str) -> FusedTensor | None:
        module, _, last = name.rpartition(".")
        assert config.experts
        if last == "gate_up_proj":
            shape = [config.experts, 2 * config.ff_width, config.width]
            rows = {"gate": slice(0, config.ff_width), "up": slice(config.ff_width, None)}
        elif last == "down_proj":
            shape = [config.experts, config.width, config.ff_width]
            rows = {"down": slice(None)}
        else:
            return None
        parts = {
            f"{module}.{expert}.{self.projection_names[ours]}.weight": (expert, own_rows)
            for expert in range(config.experts)
            for ours, own_rows in rows.items()
        }
        return FusedTensor(shape, parts)
