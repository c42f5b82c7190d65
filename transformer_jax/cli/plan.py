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
    needs = plan(config, args.devices, args.chip.lower())
    print(json.dumps(needs) if args.json else _summary(config, needs))


def _summary(config: "Config", needs: dict[str, Any]) -> str:
    collectives = needs["collective_bytes_per_device"]
    traffic = ", ".join(f"{name} {_size(size)}" for name, size in collectives.items()) or "none"
    verdict = "yes" if needs["fits"] else f"no: {_advice(config, needs)}"
    lines = {
        "parameters": f"{needs['parameters']:,}",
        "mesh": ", ".join(f"{axis} {size}" for axis, size in needs["mesh"].items()),
        "batch": "{} rows of {}".format(*needs["batch"]),
        "memory per device": f"about {_size(needs['memory_bytes_per_device'])}, "
        f"of which {_size(needs['state_bytes_per_device'])} is parameters and optimizer state",
        "FLOPs per step": f"{needs['flops_per_step']:.3g}, or {needs['seconds_per_step_at_peak']:.3g} s at peak",
        "collectives per step": f"{traffic} on each device",
        f"fits {needs['chip']}": f"{verdict} ({_size(needs['usable_bytes'])} usable)",
    }
    return "\n".join(f"{name:22}{value}" for name, value in lines.items())


def _advice(config: "Config", needs: dict[str, Any]) -> str:
    """Names the settings that would shrink the part that is too large, and that the job does not use yet."""
    mesh = needs["mesh"]
    batch_shards = mesh["data"] * mesh["fsdp"] * mesh["expert"]
    settings = []
    largest_fsdp = math.gcd(config.model.width, batch_shards)
    if largest_fsdp > mesh["fsdp"]:
        settings.append(f"mesh.fsdp={largest_fsdp}")
    if needs["state_bytes_per_device"] < needs["usable_bytes"]:  # so the activations are too large
        rows_per_device = needs["batch"][0] // batch_shards
        if rows_per_device > config.train.accumulate:
            settings.append(f"train.accumulate={rows_per_device}")
        if config.model.remat != "full":
            settings.append("model.remat=full")
        if not config.model.scan_layers:
            settings.append("model.scan_layers=true")
    return f"try {' or '.join(settings)}" if settings else "it needs mesh.tensor over more devices, or a larger chip"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
