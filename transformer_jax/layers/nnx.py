"""Our Linen modules as NNX modules. Only `to_nnx` imports NNX, which some pairs of Flax and JAX cannot."""

import functools
from typing import Any

from flax import linen as nn


def to_nnx(module: nn.Module, rngs: Any) -> Any:
    """One of our modules as an NNX module, whose dropout follows NNX's `train()` and `eval()`.

    It is an `nnx.bridge.ToNNX`, so `lazy_init(example)` makes its parameters, from the `nnx.Rngs` that are given.
    Dropout is off until `train()` is called, and then draws from the same `rngs`.
    """
    return _wrapper_class()(module, rngs)


@functools.cache
def _wrapper_class() -> type:
    from flax import nnx

    class ToNNX(nnx.bridge.ToNNX):
        # `train()` and `eval()` set this attribute on every module that has it.
        @property
        def deterministic(self) -> bool | None:
            return self.to_nnx__module.deterministic

        @deterministic.setter
        def deterministic(self, value: bool) -> None:
            self.to_nnx__module = self.to_nnx__module.clone(deterministic=value)

    return ToNNX
