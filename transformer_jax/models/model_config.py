"""`ModelConfig`: a model's hyperparameters."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from transformer_jax.field_types import Count, Length, Natural, Positive
from transformer_jax.layers.layer_config import LayerConfig

ZERO_VECTOR = -1  # the token id whose embedding is zero


def _as_tuple(names: Any) -> Any:
    """JSON gives a list, and the command line one text with commas. A config must be hashable."""
    if isinstance(names, str):
        return tuple(names.split(","))
    return tuple(names) if isinstance(names, list) else names


Names = Annotated[tuple[str, ...], BeforeValidator(_as_tuple), Field(min_length=1, description="a list of names")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(LayerConfig):
    """The shape of any of the three models, by keyword. Defaults are the paper's base model.

    Its fields, with those of a layer (`width`, `heads`, `ff_width`, `norm`, `positions`, ...), are listed in
    docs/configuration.md.
    """

    kind: Literal["encoder-decoder", "decoder", "encoder"] = "encoder-decoder"
    vocab_size: Count = 37_000
    max_length: Length = 1024  # the longest sequence that the model accepts
    encoder_layers: Count = 6
    decoder_layers: Count = 6

    scale_embeddings: bool = True  # by sqrt(width)
    embedding_norm: bool = False
    separate_positions: bool = False  # an encoder-decoder's decoder has its own learned positions and embedding norm
    first_position: Natural = 0  # of a text's first token, for sinusoidal and learned positions
    sinusoid_base: Positive = 10_000.0
    token_types: Natural = 0
    start_token: int = ZERO_VECTOR  # an encoder-decoder's first target input

    tie_embeddings: bool = True
    # Before the output table: nothing, T5's or BERT's. An encoder may have a classifier instead, or no head at all.
    head: Literal["linear", "scaled", "transform", "classifier", "none"] = "linear"
    output_bias: bool = False
    logit_soft_cap: Positive | None = None  # logits become cap * tanh(logits / cap)

    labels: Names | None = None  # a classifier's classes, in the order of its logits
    problem_type: Literal["single_label", "multi_label", "regression"] = "single_label"
    classifier_activation: Literal["tanh", "relu"] = "tanh"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not ZERO_VECTOR <= self.start_token < self.vocab_size:
            raise ValueError(f"start_token must be -1 or a token below {self.vocab_size}, not {self.start_token}")
        if not self.predicts_tokens and "decoder" in self.stacks:
            raise ValueError(f"head={self.head} needs model.kind=encoder")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError(f"labels must all differ, not {list(self.labels)}")

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model's logits are those of its vocabulary."""
        return self.head not in ("classifier", "none")

    @property
    def stacks(self) -> dict[str, int]:
        """The depth of each stack of layers that the model has: its "encoder", its "decoder" or both."""
        depths = {"encoder": self.encoder_layers, "decoder": self.decoder_layers}
        return {name: depths[name] for name in self.kind.split("-")}
