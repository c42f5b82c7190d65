"""Time attention, a training step or decoding on this machine's devices. No data is needed."""

import argparse
import json
from typing import Any

from transformer_jax.cli import options
from transformer_jax.cli.table import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    attention = benchmarks.add_parser("attention", help="every implementation, forward and backward")
    attention.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    attention.add_argument("--plot", metavar="FILE", help="also draw cost against length")
    train = benchmarks.add_parser("train", help="the step that `train` runs, for any config and mesh")
    train.add_argument(
        "--sentence-tokens", type=options.count, default=30, metavar="N", help="their mean (default: 30)"
    )
    decode = benchmarks.add_parser(
        "decode", help="beam search or greedy generation, with random weights, for any config and mesh"
    )
    decode.add_argument("--batch", type=options.count, nargs="+", default=(), metavar="N", help="default: 1 and many")
    for benchmark in train, decode:
        options.add_config(benchmark, default="base")
        options.add_hosts(benchmark)
        benchmark.add_argument("--profile", metavar="DIR", help="write a trace for XProf or TensorBoard")
    for benchmark in attention, train, decode:
        benchmark.add_argument("--json", action="store_true", help="print a JSON list of rows")


def run(args: argparse.Namespace) -> None:
    if args.benchmark == "attention":
        rows = _time_attention(args)
    else:
        is_leader = options.join_hosts(args)
        rows = _time_model(args)
        if not is_leader:
            return
    print(json.dumps(rows) if args.json else table(rows))


def _time_attention(args: argparse.Namespace) -> list[dict[str, Any]]:
    from transformer_jax.tools.benchmark import attention, scaling

    if args.plot:
        scaling.plot(args.plot)
    return attention.run(args.cases or None)


def _time_model(args: argparse.Namespace) -> list[dict[str, Any]]:
    from transformer_jax.tools.benchmark import decode, train
    from transformer_jax.training.costs import parameter_count
    from transformer_jax.training.resolve import resolve_config

    config = resolve_config(args.config, args.overrides, f"benchmark {args.benchmark}")
    if args.benchmark == "train":
        rows = train.run(config, args.sentence_tokens, args.profile)
    else:
        rows = decode.run(config, args.batch, args.profile)
    model = {"model": config.train.init_from or args.config, "parameters": parameter_count(config.model)}
    return [model | row for row in rows]
