"""What each parameter is for: the table from its name to its role.

Sharding, weight decay, Muon and the casts for inference all ask for a parameter's role.
"""

import dataclasses
import enum
import re
from typing import Any

import jax
from jaxtyping import PyTree

from transformer_jax.kernels import int8


class Use(enum.Enum):
    """How a model reads a parameter."""

    MATRIX = enum.auto()  # in a matmul
    MATMUL_BIAS = enum.auto()  # added to a matmul's result, in its precision
    TOKEN_TABLE = enum.auto()  # a row for each token: looked up, or in the matmul that gives the logits
    GAIN_OR_BIAS = enum.auto()  # of a norm, of the logits or of the attention scores, in float32
    INTEGERS = enum.auto()  # the values of an `Int8`
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Role:
    """A parameter's use, and the logical names of its last axes.

    The names are "embed" (the model's width), "heads", "mlp" (the feed-forward width), "vocab" and "experts".
    """

    use: Use
    axes: tuple[str | None, ...] = ()
    is_layer_matrix: bool = False  # `[layers, rows, columns]` in a stack, or `[layers, experts, rows, columns]`

    @property
    def decays(self) -> bool:
        """Whether weight decay applies."""
        return self.use not in (Use.MATMUL_BIAS, Use.GAIN_OR_BIAS)

    @property
    def is_of_experts(self) -> bool:
        """Whether it holds an array for each expert of a mixture."""
        return "experts" in self.axes

    @property
    def in_matmul(self) -> bool:
        """Whether inference may keep it in the precision of the matmuls."""
        return self.use in (Use.MATRIX, Use.MATMUL_BIAS, Use.TOKEN_TABLE)


# By the end of a parameter's path. The first match wins. The last rows also serve Flax's own layers.
ROLES = {
    "experts/(up|gate)/kernel": Role(Use.MATRIX, ("experts", "embed", "mlp")),
    "experts/(up|gate)/bias": Role(Use.MATMUL_BIAS, ("experts", "mlp")),
    "experts/down/kernel": Role(Use.MATRIX, ("experts", "mlp", "embed")),
    "experts/down/bias": Role(Use.MATMUL_BIAS, ("experts", None)),
    "router": Role(Use.OTHER),  # small, and read in float32
    "(query|key|value)/kernel": Role(Use.MATRIX, ("embed", "heads")),
    "(query|key|value)/bias": Role(Use.MATMUL_BIAS, ("heads",)),
    "out/kernel": Role(Use.MATRIX, ("heads", "embed")),
    "(up|gate)/kernel": Role(Use.MATRIX, ("embed", "mlp")),
    "(up|gate)/bias": Role(Use.MATMUL_BIAS, ("mlp",)),
    "down/kernel": Role(Use.MATRIX, ("mlp", "embed")),
    "(out|down|transform)/bias": Role(Use.MATMUL_BIAS),
    "tokens|unembedding|embedding": Role(Use.TOKEN_TABLE, ("vocab", "embed")),
    "output_matrix": Role(Use.TOKEN_TABLE, ("embed", "vocab")),
    "positions": Role(Use.OTHER, (None, "embed")),
    "kernel": Role(Use.MATRIX, (None, "embed")),  # any other Dense layer's matrix
    "scale|bias|relative_bias": Role(Use.GAIN_OR_BIAS),
}


def roles(params: PyTree) -> PyTree[Role]:
    """The role of each array in a tree of parameters, or in an optimizer state that mirrors one."""
    return jax.tree.map_with_path(_role, params, is_leaf=int8.is_int8)


def _role(path: tuple[Any, ...], array: Any) -> Role | int8.Int8:
    if path and isinstance(path[-1], jax.tree_util.SequenceKey):  # a weight that is held as a tuple of its layers
        path = path[:-1]
    name = "/" + jax.tree_util.keystr(path, simple=True, separator="/")
    role = _named_role(name)
    if isinstance(array, int8.Int8):
        return _int8_roles(array, role)
    is_layer_matrix = role.use is Use.MATRIX and "/layers/" in name and array.ndim == len(role.axes) + 1
    return dataclasses.replace(role, is_layer_matrix=is_layer_matrix)


def _int8_roles(weight: int8.Int8, role: Role) -> int8.Int8:
    """The role of each array of a quantized weight, whose own is `role`."""
    *stack, inputs, outputs = role.axes[::-1] if weight.is_table else role.axes
    uses = {"values": Use.INTEGERS, "a": Use.MATRIX, "b": Use.MATRIX}
    return weight.map(lambda name, _: Role(uses.get(name, Use.OTHER), (*stack, *int8.axes_of(name, inputs, outputs))))


def _named_role(name: str) -> Role:
    module, _, leaf = name.rpartition("/")
    if leaf in ("lora_a", "lora_b"):  # each of LoRA's factors has one axis of its matrix, and the rank
        *_, rows, columns = _named_role(f"{module}/kernel").axes
        return Role(Use.MATRIX, (rows, None) if leaf == "lora_a" else (None, columns))
    return next((role for ending, role in ROLES.items() if re.search(f"/({ending})$", name)), Role(Use.OTHER))
