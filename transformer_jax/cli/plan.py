"""Work out a job's memory and traffic per device, with no accelerator."""

import argparse
import json
import math
import os
from typing import TYPE_CHECKING, Any

from transformer_jax.cli import options
from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.config import Config

MAX_DEVICES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser, default="base")
    parser.add_argument("--devices", type=options.count, required=True, metavar="N")
    parser.add_argument("--chip", default="h100", help="such as a100, h200 or tpu-v5e (default: h100)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.devices > MAX_DEVICES:
        raise InputError(f"--devices {args.devices} is over the limit of {MAX_DEVICES}")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(args.devices), JAX_ENABLE_COMPILATION_CACHE="false")
    from transformer_jax.tools.plan import plan
    from transformer_jax.training.chips import CHIPS
    from transformer_jax.training.resolve import resolve_config

    if args.chip.lower() not in CHIPS:
        raise InputError(f"--chip {args.chip} is not one of {', '.join(CHIPS)}")
    config = resolve_config(args.config, args.overrides, "plan")
    found = plan(config, args.devices, args.chip.lower())
    if args.json:
        print(json.dumps(found))
        return
    traffic = ", ".join(f"{kind} {_size(n)}" for kind, n in found["collective_bytes_per_device"].items()) or "none"
    verdict = "yes" if found["fits"] else f"no: {_advice(config, found)}"
    lines = {
        "parameters": f"{found['parameters']:,}",
        "mesh": ", ".join(f"{axis} {size}" for axis, size in found["mesh"].items()),
        "batch": "{} rows of {}".format(*found["batch"]),
        "memory per device": f"about {_size(found['memory_bytes_per_device'])}, "
        f"of which {_size(found['state_bytes_per_device'])} is parameters and optimizer state",
        "FLOPs per step": "{flops_per_step:.3g}, or {seconds_per_step_at_peak:.3g} s at peak".format(**found),
        "collectives per step": f"{traffic} on each device",
        f"fits {found['chip']}": f"{verdict} ({_size(found['usable_bytes'])} usable)",
    }
    print("\n".join(f"{name:22}{value}" for name, value in lines.items()))


def _advice(config: "Config", found: dict[str, Any]) -> str:
    """Only what is still open to this job, and lessens the part that is too large."""
    model, mesh = config.model, found["mesh"]
    ways = []
    fsdp = math.gcd(model.width, mesh["data"] * mesh["fsdp"])
    if fsdp > mesh["fsdp"]:
        ways.append(f"mesh.fsdp={fsdp}")
    if found["state_bytes_per_device"] < found["usable_bytes"]:
        rows_per_device = found["batch"][0] // (mesh["data"] * mesh["fsdp"])
        if rows_per_device > config.train.accumulate:
            ways.append(f"train.accumulate={rows_per_device}")
        if model.remat != "full":
            ways.append("model.remat=full")
        if not model.scan_layers:
            ways.append("model.scan_layers=true")
    return f"try {' or '.join(ways)}" if ways else "it needs mesh.tensor over more devices, or a larger chip"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
