"""What a job will need, from compiling its real step for virtual devices."""

import collections
import dataclasses
import math
import re
from typing import Any

import jax

from transformer_jax.config.schema import Config
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for
from transformer_jax.training import costs
from transformer_jax.training.chips import CHIPS

USABLE_MEMORY = 0.75  # the share of a GPU that JAX takes by default; as good a margin for a TPU
COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")
# Over a mesh axis of size 1, in the two ways that XLA prints it.
WITHIN_ONE_DEVICE = re.compile(r"replica_groups=(\{\{0\},\{1\}|mesh\[\S*('\w+')=1\b\S* \{\2\})")
ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
CALL = re.compile(r"(?:body|calls|to_apply)=%([\w.-]+)")
TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def plan(config: Config, devices: int, chip: str) -> dict[str, Any]:
    """Returns the memory, FLOPs and traffic of one training step on `devices` chips, and whether it fits them."""
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    # The CPU compiler knows no accelerator's kernels.
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, dtype=dtype, attention="xla"))
    mesh = make_mesh(**dataclasses.asdict(config.mesh), devices=jax.devices()[:devices])
    batch = synthetic.training_batch(config)
    compiled: Any = trainer_for(config, batch, mesh).compile(batch)
    memory = compiled.memory_analysis()
    flops = costs.step_flops(config, batch)
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    usable = int(CHIPS[chip].gibibytes * 2**30 * USABLE_MEMORY)
    return {
        "parameters": costs.parameter_count(config.model),
        "mesh": dict(mesh.shape),
        "batch": list(batch.labels.shape),
        "state_bytes_per_device": memory.argument_size_in_bytes,
        "memory_bytes_per_device": needed,
        "flops_per_step": flops,
        "collective_bytes_per_device": collective_bytes(compiled.as_text()),
        "chip": chip,
        "usable_bytes": usable,
        "fits": needed <= usable,
        "seconds_per_step_at_peak": flops / (devices * CHIPS[chip].teraflops * 1e12),
    }


def collective_bytes(hlo: str) -> dict[str, int]:
    """Returns the bytes that each collective operation yields in an HLO program. A loop counts once per trip."""
    by_computation: dict[str, collections.Counter[str]] = {}
    current: collections.Counter[str] = collections.Counter()
    for line in hlo.split("\n"):  # a computation is printed after those that it calls, and the entry last
        if header := COMPUTATION.match(line):
            current = by_computation[header[1]] = collections.Counter()
        elif WITHIN_ONE_DEVICE.search(line):
            continue
        elif collective := COLLECTIVE.search(line):
            result_type, operation = collective.groups()
            current[operation] += _bytes_of(result_type)
        elif call := CALL.search(line):
            trip_count = TRIP_COUNT.search(line)
            trips = int(trip_count[1]) if trip_count else 1
            for operation, size in by_computation[call[1]].items():
                current[operation] += trips * size
    return dict(current)


def _bytes_of(hlo_type: str) -> int:
    """Returns the size of a type such as `f32[4]` or `(f32[4], bf16[2,3])`."""
    total = 0
    for bits, shape in ARRAY.findall(hlo_type):
        element_bytes = int(bits) // 8 if bits else 1  # a `pred` names no size
        total += element_bytes * math.prod(int(size) for size in shape.split(",") if size)
    return total
