"""Print the log-probability of each translation, continuation or line of a corpus, a JSON object a line."""

import argparse
import json

from transformer_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    options.add_corpus(parser)
    options.add_languages(parser)
    options.add_prefix(parser)


def run(args: argparse.Namespace) -> None:
    scores = options.load_model(args).score_corpus(
        args.corpus,
        args.prefix,
        args.columns,
        source_language=args.source_language,
        target_language=args.target_language,
        header=args.header,
        encoding=args.encoding,
    )
    for score in scores:
        print(json.dumps({"log_prob": score.log_prob, "tokens": score.tokens}), flush=True)
