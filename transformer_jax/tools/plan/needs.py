"""What a job will need, from compiling its real step for virtual devices."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax.config.draft import with_values
from transformer_jax.config.schema import Config
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for
from transformer_jax.tools.plan.collectives import collective_bytes
from transformer_jax.training import costs
from transformer_jax.training.chips import CHIPS
from transformer_jax.training.fit import with_scan_where_needed

USABLE_MEMORY = 0.75  # the share of a GPU that JAX takes by default; as good a margin for a TPU


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The devices that a job is planned for."""

    devices: int
    chip: str  # a key of CHIPS

    @property
    def usable_bytes(self) -> int:
        """The memory that a job may take on each device."""
        return int(CHIPS[self.chip].gibibytes * 2**30 * USABLE_MEMORY)

    def mesh(self, config: Config) -> Mesh:
        return make_mesh(**dataclasses.asdict(config.mesh), devices=jax.devices()[: self.devices])


@functools.cache
def needs(config: Config, cluster: Cluster) -> dict[str, Any]:
    """Returns the memory, FLOPs and traffic of one training step, and whether it fits the cluster."""
    dtype = "float32" if config.model.dtype == "float32" else "bfloat16"
    # The CPU compiler knows no accelerator's kernels.
    config = with_values(config, {"model.dtype": dtype, "model.attention": "xla"})
    mesh = cluster.mesh(config)
    config = with_scan_where_needed(config, mesh, cluster.usable_bytes)
    batch = synthetic.training_batch(config)
    compiled: Any = trainer_for(config, batch, mesh).compile(batch)
    memory = compiled.memory_analysis()
    memory_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    flops = costs.step_flops(config, batch)
    return {
        "parameters": costs.parameter_count(config.model),
        "mesh": dict(mesh.shape),
        "batch": list(batch.labels.shape),
        "scan_layers": bool(config.model.scan_layers),
        "state_bytes_per_device": memory.argument_size_in_bytes,
        "memory_bytes_per_device": memory_bytes,
        "flops_per_step": flops,
        "collective_bytes_per_device": collective_bytes(compiled.as_text()),
        "chip": cluster.chip,
        "usable_bytes": cluster.usable_bytes,
        "fits": memory_bytes <= cluster.usable_bytes,
        "seconds_per_step_at_peak": flops / (cluster.devices * CHIPS[cluster.chip].teraflops * 1e12),
    }
