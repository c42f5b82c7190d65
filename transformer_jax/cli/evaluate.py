"""Score a model on a corpus: BLEU, chrF, perplexity and bits per byte, or accuracy and F1."""

import argparse
import json

from transformer_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    options.add_corpus(parser)
    parser.add_argument("--label", default="", metavar="COLUMN", help="a classifier's labels (default: as in training)")
    options.add_languages(parser)
    options.add_search(parser)
    parser.add_argument(
        "--bleu-tokenizer",
        default="auto",
        metavar="NAME",
        help="sacreBLEU's 13a, intl, zh, char, none, ja-mecab or ko-mecab (default: by the references' script)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    scores = options.load_model(args).evaluate(
        args.corpus,
        args.prefix,
        args.columns,
        source_language=args.source_language,
        target_language=args.target_language,
        bleu_tokenizer=args.bleu_tokenizer,
        label=args.label,
        header=args.header,
        encoding=args.encoding,
        **options.search_options(args),
    )
    if args.json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        if isinstance(value, float):
            print(f"{name:14}{value:9.3f}  {scores.get(f'{name}_signature', '')}".rstrip())
