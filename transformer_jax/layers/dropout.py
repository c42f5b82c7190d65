"""When a module drops out, and with which seeds."""

from typing import Any

from transformer_jax.kernels.dropout import Seeds, dropout_seeds


def seeds_for_call(module: Any, batch: int, given: Seeds | None, deterministic: bool | None) -> Seeds | None:
    """The dropout seeds of one call of a Linen module, or None for no dropout.

    Dropout is off by default. Seeds switch it on, and so does Flax's `deterministic=False`, which draws them from the
    "dropout" stream. `deterministic=True` switches it off. The call's `deterministic` overrules the module's.
    """
    if deterministic is None:
        deterministic = module.deterministic
    if deterministic is None:
        return given
    if deterministic:
        return None
    return dropout_seeds(module.make_rng("dropout"), batch) if given is None else given
