"""Time attention, a training step or decoding on this machine's devices. No data is needed."""

import argparse
import json

from transformer_jax.cli import options
from transformer_jax.cli.table import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    attention = kinds.add_parser("attention", help="every implementation, forward and backward")
    attention.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    attention.add_argument("--plot", metavar="FILE", help="also draw cost against length")
    train = kinds.add_parser("train", help="the step that `train` runs, for any config and mesh")
    train.add_argument(
        "--sentence-tokens", type=options.count, default=30, metavar="N", help="their mean (default: 30)"
    )
    decode = kinds.add_parser(
        "decode", help="beam search or greedy generation, with random weights, for any config and mesh"
    )
    decode.add_argument("--batch", type=options.count, nargs="+", default=(), metavar="N", help="default: 1 and many")
    for kind in train, decode:
        options.add_config(kind, default="base")
        options.add_hosts(kind)
        kind.add_argument("--profile", metavar="DIR", help="write a trace for XProf or TensorBoard")
    for kind in attention, train, decode:
        kind.add_argument("--json", action="store_true", help="print a JSON list of rows")


def run(args: argparse.Namespace) -> None:
    if args.kind == "attention":
        from transformer_jax.tools.benchmark import attention

        if args.plot:
            attention.plot(args.plot)
        rows = attention.run(args.cases or None)
    else:
        leads = options.join_hosts(args)
        from transformer_jax.tools.benchmark import decode, train
        from transformer_jax.training.costs import parameter_count
        from transformer_jax.training.resolve import resolve_config

        config = resolve_config(args.config, args.overrides, f"benchmark {args.kind}")
        if args.kind == "train":
            rows = train.run(config, args.sentence_tokens, args.profile)
        else:
            rows = decode.run(config, args.batch, args.profile)
        if not leads:
            return
        model = {"model": config.train.init_from or args.config, "parameters": parameter_count(config.model)}
        rows = [model | row for row in rows]
    print(json.dumps(rows) if args.json else table(rows))
