"""Score files of translations, and test whether they differ from the first by more than chance."""

import argparse
import json
from typing import Any

from transformer_jax.cli import evaluate, options, streams
from transformer_jax.cli.table import table

METRICS = ("bleu", "chrf")
SIGNIFICANT = 0.05  # a p-value below this gets a star


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "systems", nargs="+", metavar="FILE", help="a system's translations, or - for stdin; the first is the baseline"
    )
    options.add_scoring(parser, "a reference, with a line for each translation")
    parser.add_argument("--corpus", metavar="CORPUS", help="its targets are the first references")
    options.add_corpus_layout(parser)
    parser.add_argument("--skip-bad-lines", action="store_true", help="go on past the corpus's broken rows")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each system")


def run(args: argparse.Namespace) -> None:
    from transformer_jax.evaluation.comparison import compare

    all_scores = compare(
        [_read_stdin() if name == "-" else name for name in args.systems],
        args.reference,
        corpus=args.corpus,
        columns=args.columns,
        header=args.header,
        encoding=args.encoding,
        bleu_tokenizer=args.bleu_tokenizer,
        skip_bad_lines=args.skip_bad_lines,
    )
    if args.json:
        for name, scores in zip(args.systems, all_scores, strict=True):
            print(json.dumps({"system": name} | scores))
    elif len(all_scores) == 1:
        evaluate.print_scores(all_scores[0])
    else:
        _print_comparison(args.systems, all_scores)


def _read_stdin() -> list[str]:
    return [line for lines, _ in streams.input_blocks(None, "utf-8") for line in lines]


def _print_comparison(names: list[str], all_scores: list[dict[str, Any]]) -> None:
    print(table([_row(name, scores) for name, scores in zip(names, all_scores, strict=True)]))
    print(f"\n* differs from {names[0]} with p < {SIGNIFICANT}, by paired bootstrap resampling")
    for metric in METRICS:
        print(f"{metric}: {all_scores[0][f'{metric}_signature']}")


def _row(name: str, scores: dict[str, Any]) -> dict[str, str]:
    row = {"system": name}
    for metric in METRICS:
        p_value = scores.get(f"{metric}_p_value")
        row[metric] = f"{scores[metric]:.2f}"
        row[f"{metric} 95% interval"] = f"{scores[f'{metric}_mean']:.2f} ± {scores[f'{metric}_ci']:.2f}"
        row[f"{metric} p"] = "-" if p_value is None else f"{p_value:.3f}{' *' if p_value < SIGNIFICANT else ''}"
    return row
