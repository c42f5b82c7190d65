"""A mixture of experts in place of the feed-forward network (Shazeer et al., 2017):

    p = softmax(x R)                                        the router
    MoE(x) = sum over the k largest p[e] of p[e] FFN[e](x)

The balancing loss is that of the Switch Transformer (Fedus et al., 2021), for each row of a batch:

    experts * sum over e of (expert e's share of the row's choices) * (the mean of p[e] over the row)

It is 1 where the experts are used evenly.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from transformer_jax.kernels.experts import ExpertWeights, Projection, mix_experts
from transformer_jax.layers.dense import kernel_param
from transformer_jax.layers.sown import AUXILIARY_LOSSES, EXPERT_LOAD, RowLosses
from transformer_jax.parallel import sharding

ROUTER_STDDEV = 0.02


class MixtureOfExperts(nn.Module):
    """Feed-forward networks of which a router chooses a few for each token: `[batch, length, width]` -> the same.

    No token is dropped, so a token's output depends on that token alone. The layer sows its balancing loss into
    "losses", and the number of tokens that each expert got into "expert_load".

    Attributes:
        width: The size of the input and the output.
        ff_width: The size of each expert's inner layer.
        experts: The number of feed-forward networks.
        experts_per_token: How many of them each token goes through.
        normalize_gates: Scales the chosen experts' probabilities to sum to 1. By default it does so unless only one is
            chosen, whose gate would then be constant and teach the router nothing.
        balancing_loss: The weight of the balancing loss.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        gated: Multiplies the activation by a second projection. With "silu", that is SwiGLU.
        use_bias: Whether the experts' projections have biases. The router has none.
        zero_output: Starts each expert's last projection at zero.
        dtype: The precision of the experts' matmuls. The router and the parameters are float32.
    """

    width: int = 512
    ff_width: int = 2048
    experts: int = 8
    experts_per_token: int = 2
    normalize_gates: bool | None = None
    balancing_loss: float = 0.01
    activation: str = "relu"
    gated: bool = False
    use_bias: bool = True
    zero_output: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length width"], is_token: Bool[Array, "batch length"] | None = None
    ) -> Float[Array, "batch length width"]:
        """Where `is_token` is False, the output is zero, and counts in neither the balancing loss nor the load."""
        check_experts(self.experts, self.experts_per_token)
        if jnp.ndim(x) != 3:
            raise ValueError(f"a mixture of experts takes x of the shape [batch, length, width], not {jnp.shape(x)}")
        if is_token is None:
            is_token = jnp.ones(x.shape[:2], bool)
        router = self.param("router", nn.initializers.normal(ROUTER_STDDEV), (self.experts, x.shape[-1]))
        weights, down_bias = _Experts(self._shapes(x.shape[-1]), self.use_bias, self.zero_output, name="experts")()

        probabilities = jax.nn.softmax(_per_token(_router_logits, x, router))
        _, choices = lax.top_k(lax.stop_gradient(probabilities), self.experts_per_token)
        choices = jnp.where(is_token[..., None], choices, -1)
        chosen = jax.nn.one_hot(choices, self.experts, dtype=jnp.float32)  # [batch, length, k, experts]
        gates = (chosen * probabilities[:, :, None]).sum(-1)
        if normalizes_gates(self.normalize_gates, self.experts_per_token):
            gates /= jnp.where(is_token, gates.sum(-1), 1)[..., None]
        self._sow_balance(probabilities, chosen.sum((1, 2)), is_token)

        y = mix_experts(jnp.asarray(x, self.dtype), choices, gates, weights, self.activation)
        if down_bias is not None:
            y += _per_token(jnp.matmul, (chosen * gates[..., None]).sum(2).astype(y.dtype), down_bias.astype(y.dtype))
        return y

    @nn.nowrap
    def _shapes(self, inputs: int) -> tuple[tuple[str, tuple[int, int, int]], ...]:
        inner = self.experts, inputs, self.ff_width
        gate = [("gate", inner)] if self.gated else []
        return ("up", inner), *gate, ("down", (self.experts, self.ff_width, self.width))

    @nn.nowrap
    def _sow_balance(
        self,
        probabilities: Float[Array, "batch length experts"],
        counts: Float[Array, "batch experts"],
        is_token: Bool[Array, "batch length"],
    ) -> None:
        if self.is_initializing():  # or `init` would return them beside the parameters
            return
        self.sow(EXPERT_LOAD, "tokens", counts.sum(0))
        if not self.balancing_loss:
            return
        tokens = jnp.maximum(is_token.sum(1, keepdims=True), 1).astype(jnp.float32)
        shares = counts / (tokens * self.experts_per_token)
        mean_probabilities = jnp.where(is_token[..., None], probabilities, 0).sum(1) / tokens
        by_row = self.experts * (shares * mean_probabilities).sum(-1)
        self.sow(AUXILIARY_LOSSES, "balancing", RowLosses.of(self.balancing_loss * by_row))


class _Experts(nn.Module):
    """The experts' parameters: those of a `FeedForward`, each with a leading axis of experts."""

    shapes: tuple[tuple[str, tuple[int, int, int]], ...]
    use_bias: bool
    zero_output: bool

    @nn.compact
    def __call__(self) -> tuple[ExpertWeights, Float[Array, "experts width"] | None]:
        """The weights, and apart from them the down projection's bias."""
        *inner, down = (
            _Projection(shape, self.use_bias, self.zero_output and name == "down", name=name)()
            for name, shape in self.shapes
        )
        return ExpertWeights(tuple(inner), down.kernel), down.bias


class _Projection(nn.Module):
    shape: tuple[int, int, int]  # experts, inputs, outputs
    use_bias: bool
    starts_at_zero: bool

    @nn.compact
    def __call__(self) -> Projection:
        experts, _, outputs = self.shape
        initializer = nn.initializers.zeros if self.starts_at_zero else nn.initializers.xavier_uniform(batch_axis=0)
        kernel = kernel_param(self, initializer, self.shape)
        bias = self.param("bias", nn.initializers.zeros, (experts, outputs)) if self.use_bias else None
        return Projection(kernel, bias)


def check_experts(experts: int, experts_per_token: int) -> None:
    if not 1 <= experts_per_token <= experts:
        raise ValueError(f"experts_per_token must be from 1 to experts={experts}, not {experts_per_token}")


def normalizes_gates(normalize_gates: bool | None, experts_per_token: int) -> bool:
    """The setting, with its default filled in."""
    return experts_per_token > 1 if normalize_gates is None else normalize_gates


def _router_logits(x: Array, router: Array) -> Array:
    """In full float32, since rounding would change which experts are chosen."""
    return jnp.matmul(x.astype(jnp.float32), router.astype(jnp.float32).T, precision=lax.Precision.HIGHEST)


def _per_token(function: Callable[[Array, Array], Array], x: Array, weight: Array) -> Array:
    """`function(x, weight)`, whose result is split by tokens as `x` is, and in no other way."""
    rows, length, _ = jax.typeof(x).sharding.spec
    y = sharding.compiler_sharded(function, jax.P(rows, length, None), x, weight)
    return sharding.constrain(y, sharding.RESIDUAL)
