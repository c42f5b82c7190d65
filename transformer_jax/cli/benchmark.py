"""Time attention, a training step or decoding on this machine's devices. No data is needed."""

import argparse
import json
from typing import Any

from transformer_jax.cli import options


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
    from transformer_jax.config import load_config

    if args.kind == "attention":
        from transformer_jax.benchmark import attention

        if args.plot:
            attention.plot(args.plot)
        rows = attention.run(args.cases or None)
    else:
        config, leads = load_config(args.config, args.overrides), options.join_hosts(args)
        from transformer_jax.benchmark import decode, train

        if args.kind == "train":
            rows = train.run(config, args.sentence_tokens, args.profile)
        else:
            rows = decode.run(config, args.batch, args.profile)
        if not leads:
            return
    print(json.dumps(rows) if args.json else _table(rows))


def _table(rows: list[dict[str, Any]]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        return "-" if value is None else f"{value:,}" if type(value) is int else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([show(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
