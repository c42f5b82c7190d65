"""Whether a job fits its mesh and its devices' memory."""

import math
import os

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.schema import Config
from transformer_jax.data.stream import ROW_MULTIPLE
from transformer_jax.errors import InputError
from transformer_jax.parallel import sharding


def check_fit(config: Config, mesh: Mesh, rows: int, widths: tuple[int, int], resuming: bool = False) -> None:
    """Refuses a mesh that does not divide the work, and names a setting that would."""
    model, accumulate, shape = config.model, config.train.accumulate, mesh.shape
    if (whole := math.gcd(model.heads, model.ff_width)) % shape["tensor"]:
        raise InputError(
            f"mesh.tensor={shape['tensor']} must divide the {model.heads} heads and the feed-forward width of "
            f"{model.ff_width}. Try mesh.tensor={math.gcd(whole, shape['tensor'])}."
        )
    if (whole := math.gcd(*widths)) % shape["context"]:
        raise InputError(
            f"mesh.context={shape['context']} must divide rows of {' and '.join(str(w) for w in widths if w)} tokens. "
            f"Try mesh.context={math.gcd(whole, shape['context'])}."
        )
    shards = sharding.row_shards(mesh)
    if rows % (shards * accumulate):
        unit = math.lcm(shards * accumulate, ROW_MULTIPLE)
        fix = f"train.batch_tokens={max(1, round(rows / unit)) * unit * widths[0]}"
        if resuming:  # the batch is part of the run
            fix = f"train.accumulate=1 with {math.gcd(rows, shards)} such shard(s), and other devices on mesh.tensor"
        raise InputError(
            f"train.batch_tokens={config.train.batch_tokens} makes {rows} rows of {widths[0]}, which do not divide "
            f"over {shards} data and fsdp shard(s) x train.accumulate={accumulate}. Try {fix}."
        )


def check_state_fits(state: PyTree) -> None:
    """Refuses at once what XLA would compile for minutes, or crash on. `state` has shapes and shardings."""
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(state))
    stats = jax.local_devices()[0].memory_stats() or {}
    available = stats.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > available:
        raise InputError(
            f"out of memory: the parameters and the optimizer state take {needed / 2**30:,.1f} GiB on each device, "
            f"which has {available / 2**30:,.1f}. Use mesh.fsdp over more devices, or a smaller model."
        )
