"""Work out a job's memory and traffic per device, with no accelerator."""

import argparse
import json
import os
from typing import Any

from transformer_jax.cli import options
from transformer_jax.errors import InputError

MAX_DEVICES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser, default="base")
    parser.add_argument("--devices", type=options.count, required=True, metavar="N")
    parser.add_argument("--chip", default="h100", help="such as a100, h200 or tpu-v5e (default: h100)")
    parser.add_argument("--propose", action="store_true", help="choose the mesh, and other settings if it needs them")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.devices > MAX_DEVICES:
        raise InputError(f"--devices {args.devices} is over the limit of {MAX_DEVICES}")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(args.devices), JAX_ENABLE_COMPILATION_CACHE="false")
    from transformer_jax.tools.plan import advice
    from transformer_jax.tools.plan.needs import Cluster, needs
    from transformer_jax.training.chips import CHIPS
    from transformer_jax.training.resolve import resolve_config

    if args.chip.lower() not in CHIPS:
        raise InputError(f"--chip {args.chip} is not one of {', '.join(CHIPS)}")
    config = resolve_config(args.config, args.overrides, "plan")
    if args.propose and (mesh_keys := [key for key in args.overrides if key.startswith("mesh.")]):
        raise InputError(f"--propose chooses the mesh, so {mesh_keys[0]} cannot be set")
    cluster = Cluster(args.devices, args.chip.lower())

    planned = advice.fitted(advice.with_simplest_mesh(config, cluster), cluster) if args.propose else config
    report = needs(planned, cluster)
    if not args.json:
        print(_summary(report), flush=True)  # the search that may follow compiles several more steps
    advised = planned if args.propose else advice.fitted(config, cluster)
    found = {
        "settings": advice.changes(config, advised),
        "memory_bytes_per_device": needs(advised, cluster)["memory_bytes_per_device"],
        "fits": needs(advised, cluster)["fits"],
    }
    if args.json:
        print(json.dumps(report | {"advice": found}))
    elif args.propose or not report["fits"]:
        print(_line("advice", _advice(found)))


def _summary(needs: dict[str, Any]) -> str:
    collectives = needs["collective_bytes_per_device"]
    traffic = ", ".join(f"{name} {_size(size)}" for name, size in collectives.items()) or "none"
    verdict = "yes" if needs["fits"] else "no"
    lines = {
        "parameters": f"{needs['parameters']:,}",
        "mesh": ", ".join(f"{axis} {size}" for axis, size in needs["mesh"].items()),
        "batch": "{} rows of {}".format(*needs["batch"]),
        "layers": "in a loop (scan_layers)" if needs["scan_layers"] else "unrolled",
        "memory per device": f"about {_size(needs['memory_bytes_per_device'])}, "
        f"of which {_size(needs['state_bytes_per_device'])} is parameters and optimizer state",
        "FLOPs per step": f"{needs['flops_per_step']:.3g}, or {needs['seconds_per_step_at_peak']:.3g} s at peak",
        "collectives per step": f"{traffic} on each device",
        f"fits {needs['chip']}": f"{verdict} ({_size(needs['usable_bytes'])} usable)",
    }
    return "\n".join(_line(name, value) for name, value in lines.items())


def _advice(found: dict[str, Any]) -> str:
    settings = " ".join(f"{options.OVERRIDE}{key}={str(value).lower()}" for key, value in found["settings"].items())
    memory = _size(found["memory_bytes_per_device"])
    if found["fits"]:
        return f"it fits, in {memory}, with {settings or 'the settings as they are'}"
    least = f"the least found is {memory}, with {settings}" if settings else "no setting saves memory"
    return f"it needs more devices or a larger chip: {least}"


def _line(name: str, value: str) -> str:
    return f"{name:22}{value}"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
