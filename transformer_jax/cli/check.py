"""Check that this machine's kernels are right, and time them beside the vendor's. No data is needed."""

import argparse
import json
import sys
from typing import Any

from transformer_jax.cli.table import cell, table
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
    wrong_parts = [part for part, row in check.rows_of(report) if row["wrong"]]
    if wrong_parts:
        print(f"error: {len(wrong_parts)} wrong result(s), in {', '.join(dict.fromkeys(wrong_parts))}", file=sys.stderr)
        return 1
    return 0


def _print(report: dict[str, Any], as_json: bool) -> None:
    from transformer_jax.tools.check import rows_of

    if as_json:
        print(json.dumps(report, indent=2), flush=True)
    else:
        print(", ".join(f"{name} {value}" for name, value in report["machine"].items()) + "\n")
        print(table([_line(part, row) for part, row in rows_of(report)]), flush=True)


def _line(part: str, row: dict[str, Any]) -> dict[str, str]:
    """Returns the cells of one line of the table."""
    case = row.get("case") or row["model"]
    if "parameters" in row:
        case += f", {row['parameters']:,} parameters"
    if "batch" in row:
        case += f", batch {row['batch']}"

    path = row.get("kernel") or row.get("path", "")
    if "interpreter" in row.get("on", ""):
        path += f" ({row['on']})"

    names = DECODE_FIGURES if part == "decode" else FIGURES
    figures = [FIGURES[name].format(cell(row[name])) for name in names if row.get(name)]
    return {"part": part, "case": case, "path": path, "verdict": _verdict(row), "result": ", ".join(figures)}


def _verdict(row: dict[str, Any]) -> str:
    if row["wrong"]:
        return "WRONG"
    return "not run" if row["note"] else "ok"
