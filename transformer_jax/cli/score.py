"""Print the log-probability of each translation, continuation or line of a corpus, a JSON object a line."""

import argparse
import json
import logging
import math

from transformer_jax.cli import options, streams

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    options.add_corpus(parser)
    options.add_languages(parser)
    options.add_prefix(parser)
    options.add_sentence_splitting(parser)
    options.add_skipping(parser)


def run(args: argparse.Namespace) -> None:
    scores = options.load_model(args).score_corpus(
        args.corpus,
        args.prefix,
        args.columns,
        source_language=args.source_language,
        target_language=args.target_language,
        header=args.header,
        encoding=args.encoding,
        split_sentences=args.split_sentences,
        skip_bad_lines=args.skip_bad_lines,
    )
    skipped = 0
    for score in scores:
        print(json.dumps({"log_prob": streams.number_or_null(score.log_prob), "tokens": score.tokens}), flush=True)
        skipped += math.isnan(score.log_prob)
    if skipped:
        log.warning(f"In all, {skipped:,} line(s) were skipped.")
