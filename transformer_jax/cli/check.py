"""Check that this machine's kernels are right, and time them beside the vendor's. No data is needed."""

import argparse
import json
import sys
from typing import Any

from transformer_jax.cli.table import show, table
from transformer_jax.errors import DeviceLostError

# How each figure reads in the table. The JSON has more.
FIGURES = {
    "ms": "{} ms",
    "tflops": "{} TFLOP/s",
    "speed_to_vendor": "{}x the vendor's best",
    "step_ms": "{} ms a step",
    "tokens_per_second": "{} tokens/s",
    "prefill_ms": "prefill {} ms",
    "decode_tokens_per_second": "decoding {} tokens/s",
    "bleu": "BLEU {}",
    "train_s": "trained in {} s",
    "error": "error {}",
    "note": "{}",
}
DECODE_FIGURES = ("prefill_ms", "decode_tokens_per_second", "note")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, to send to us")


def run(args: argparse.Namespace) -> int:
    from transformer_jax.tools import check

    report: dict[str, Any] = {}
    try:
        check.run(report)
    except DeviceLostError:
        _print(report, args.json)
        raise
    _print(report, args.json)
    if wrong := [part for part, row in check.rows_of(report) if row["wrong"]]:
        print(f"error: {len(wrong)} wrong result(s), in {', '.join(dict.fromkeys(wrong))}", file=sys.stderr)
    return 1 if wrong else 0


def _print(report: dict[str, Any], as_json: bool) -> None:
    from transformer_jax.tools.check import rows_of

    if as_json:
        print(json.dumps(report, indent=2), flush=True)
    else:
        print(", ".join(f"{name} {value}" for name, value in report["machine"].items()) + "\n")
        print(table([_line(part, row) for part, row in rows_of(report)]), flush=True)


def _line(part: str, row: dict[str, Any]) -> dict[str, str]:
    case = [row.get("case") or row["model"]]
    case += [f"{row['parameters']:,} parameters"] if "parameters" in row else []
    case += [f"batch {row['batch']}"] if "batch" in row else []
    path = row.get("kernel") or row.get("path", "")
    names = [name for name in (DECODE_FIGURES if part == "decode" else FIGURES) if row.get(name)]
    return {
        "part": part,
        "case": ", ".join(case),
        "path": f"{path} ({row['on']})" if "interpreter" in row.get("on", "") else path,
        "verdict": "WRONG" if row["wrong"] else "not run" if row["note"] else "ok",
        "result": ", ".join(FIGURES[name].format(show(row[name])) for name in names),
    }
