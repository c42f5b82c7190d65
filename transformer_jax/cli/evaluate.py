"""Score a model on a corpus: BLEU, chrF, perplexity and bits per byte, or accuracy and F1."""

import argparse
import json

from transformer_jax.cli import options
from transformer_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    options.add_corpus(parser)
    parser.add_argument("--label", default="", metavar="COLUMN", help="a classifier's labels (default: as in training)")
    options.add_languages(parser)
    options.add_search(parser)
    options.add_scoring(parser, "a further reference, with a line for each of the corpus's")
    parser.add_argument("--output", metavar="FILE", help="keep the translations")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.output == "-":
        raise InputError("stdout is for the scores: give --output a file")
    scores = options.load_model(args).evaluate(
        args.corpus,
        args.prefix,
        args.columns,
        source_language=args.source_language,
        target_language=args.target_language,
        bleu_tokenizer=args.bleu_tokenizer,
        references=args.reference,
        output=args.output,
        label=args.label,
        header=args.header,
        encoding=args.encoding,
        **options.search_options(args),
    )
    if args.json:
        print(json.dumps(scores))
    else:
        print_scores(scores)


def print_scores(scores: dict[str, float | str]) -> None:
    for name, value in scores.items():
        if isinstance(value, float):
            print(f"{name:14}{value:9.3f}  {scores.get(f'{name}_signature', '')}".rstrip())
        elif isinstance(value, int):
            print(f"{name:14}{value:5}")
