"""Whether a job fits its mesh and its devices' memory."""

import math
import os

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.draft import with_values
from transformer_jax.config.schema import Config
from transformer_jax.data.batches import ROW_MULTIPLE
from transformer_jax.errors import InputError
from transformer_jax.parallel import sharding
from transformer_jax.training.costs import parameter_count

GATHERED_BYTES_PER_PARAMETER = 10  # a float32 weight, its bfloat16 cast and its float32 gradient
MOST_GATHERED = 1 / 3  # of a device's memory. The state and the activations need the rest

MEMORY_ADVICE = (
    "These give the same model in less: a higher train.accumulate, model.remat=full, or mesh.fsdp over more devices. "
    "`transformer-jax plan` tries them."
)


def check_model_divides(config: Config, mesh: Mesh) -> None:
    """The part of `check_fit` that needs no data, and so need not wait until a corpus is tokenised."""
    model = config.model
    tensor = mesh.shape["tensor"]
    if model.heads % tensor or model.ff_width % tensor:
        raise InputError(
            f"mesh.tensor={tensor} must divide the {model.heads} heads and the feed-forward width of "
            f"{model.ff_width}. Try mesh.tensor={math.gcd(model.heads, model.ff_width, tensor)}."
        )

    expert = mesh.shape["expert"]
    if model.experts and model.experts % expert:
        raise InputError(
            f"mesh.expert={expert} must divide the {model.experts} experts. "
            f"Try mesh.expert={math.gcd(model.experts, expert)}."
        )


def check_fit(config: Config, mesh: Mesh, rows: int, row_lengths: tuple[int, int], resuming: bool = False) -> None:
    """Refuses a mesh that does not divide the work, and names a setting that would.

    `row_lengths` are those of a batch's targets and of its sources, 0 if it has none.
    """
    check_model_divides(config, mesh)
    context = mesh.shape["context"]
    if any(length % context for length in row_lengths):
        lengths = " and ".join(str(length) for length in row_lengths if length)
        raise InputError(
            f"mesh.context={context} must divide rows of {lengths} tokens. "
            f"Try mesh.context={math.gcd(*row_lengths, context)}."
        )

    shards = sharding.row_shards(mesh)
    accumulate = config.train.accumulate
    if rows % (shards * accumulate):
        axes = "data, fsdp and expert" if mesh.shape["expert"] > 1 else "data and fsdp"
        if resuming:  # the batch is part of the run
            fix = _settings_for_rows(config, mesh, rows, row_lengths)
        else:
            multiple = math.lcm(shards * accumulate, ROW_MULTIPLE)
            nearest_rows = max(1, round(rows / multiple)) * multiple
            fix = f"train.batch_tokens={nearest_rows * row_lengths[0]}"
        raise InputError(
            f"train.batch_tokens={config.train.batch_tokens} makes {rows} rows of {row_lengths[0]}, which do not "
            f"divide over {shards} {axes} shard(s) x train.accumulate={accumulate}. Try {fix}."
        )


def _settings_for_rows(config: Config, mesh: Mesh, rows: int, row_lengths: tuple[int, int]) -> str:
    """The settings that divide this batch over the most devices. Those beyond its rows share a row."""
    tensor_limit = math.gcd(config.model.heads, config.model.ff_width)
    context_limit = math.gcd(*row_lengths)

    def split(devices: int) -> tuple[int, int, int]:
        """The sizes of the rows' axes together, of `tensor` and of `context`. Their product may fall short."""
        if devices == mesh.size and rows % sharding.row_shards(mesh) == 0:
            return sharding.row_shards(mesh), mesh.shape["tensor"], mesh.shape["context"]
        shards = math.gcd(rows, devices)
        tensor = math.gcd(tensor_limit, devices // shards)
        return shards, tensor, math.gcd(context_limit, devices // shards // tensor)

    devices = next(count for count in range(mesh.size, 0, -1) if math.prod(split(count)) == count)
    shards, tensor, context = split(devices)
    expert = math.gcd(mesh.shape["expert"], shards)
    fsdp = math.gcd(mesh.shape["fsdp"], shards // expert)
    if fsdp < mesh.shape["fsdp"]:  # the state may need all the devices that it can get
        fsdp = shards // expert
    sizes = {"data": shards // expert // fsdp, "fsdp": fsdp, "expert": expert, "context": context, "tensor": tensor}
    settings = [f"mesh.{axis}={size}" for axis, size in sizes.items() if size != mesh.shape[axis]]

    own_rows = rows // shards
    if own_rows % config.train.accumulate:  # more microbatches need no more memory
        counts = range(config.train.accumulate, own_rows)
        settings.append(f"train.accumulate={next((count for count in counts if own_rows % count == 0), own_rows)}")
    return " ".join(settings) + (f" on {devices} of the {mesh.size} devices" if devices < mesh.size else "")


def with_scan_where_needed(config: Config, mesh: Mesh, available: int) -> Config:
    """The config with `model.scan_layers` decided, unless it is set. `available` is one device's memory, in bytes.

    Under FSDP, XLA may gather the weights of all unrolled layers at once. A loop holds one layer's at a time.
    """
    if config.model.scan_layers is not None or mesh.shape["fsdp"] == 1:
        return config
    shards_in_use = mesh.size // (mesh.shape["data"] * mesh.shape["fsdp"] * mesh.shape["context"])
    gathered = GATHERED_BYTES_PER_PARAMETER * parameter_count(config.model) / shards_in_use
    return with_values(config, {"model.scan_layers": gathered > MOST_GATHERED * available})


def device_bytes() -> int:
    """The memory of this host's first device."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_state_fits(state: PyTree) -> None:
    """Refuses at once what XLA would compile for minutes, or crash on. `state` has shapes and shardings."""
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(state))
    available = device_bytes()
    if needed > available:
        raise InputError(
            f"out of memory: the parameters and the optimizer state take {needed / 2**30:,.1f} GiB on each device, "
            f"which has {available / 2**30:,.1f}. Use mesh.fsdp over more devices, or a smaller model."
        )
