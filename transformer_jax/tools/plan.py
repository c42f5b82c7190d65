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


def plan(config: Config, devices: int, chip: str) -> dict[str, Any]:
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    # The CPU compiler knows no accelerator's kernels.
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, dtype=dtype, attention="xla"))
    mesh = make_mesh(**dataclasses.asdict(config.mesh), devices=jax.devices()[:devices])
    batch = synthetic.training_batch(config)
    compiled: Any = trainer_for(config, batch, mesh).compile(batch)
    memory, flops = compiled.memory_analysis(), costs.step_flops(config, batch)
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
    """The size of each kind of collective's results over one step, with loop bodies counted once per trip."""
    totals: dict[str, collections.Counter[str]] = {}
    current: collections.Counter[str] = collections.Counter()
    for line in hlo.split("\n"):  # a computation is printed after those that it calls, and the entry last
        if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            current = totals[header[1]] = collections.Counter()
        elif WITHIN_ONE_DEVICE.search(line):
            continue
        elif found := COLLECTIVE.search(line):
            for bits, shape in ARRAY.findall(found[1]):
                current[found[2]] += int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        elif called := re.search(r"(?:body|calls|to_apply)=%([\w.-]+)", line):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            current.update({kind: size * int(trips[1] if trips else 1) for kind, size in totals[called[1]].items()})
    return dict(current)
