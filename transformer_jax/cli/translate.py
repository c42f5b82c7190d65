"""Translate a line at a time, from a file or a pipe."""

import argparse
import json
import logging
from typing import TYPE_CHECKING, Any

from transformer_jax.cli import options, streams

if TYPE_CHECKING:
    from transformer_jax.inference.outputs import NBest

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    parser.add_argument("--input", metavar="FILE", help="default: stdin")
    parser.add_argument("--output", metavar="FILE", help="default: stdout")
    parser.add_argument(
        "--n-best", type=options.count, metavar="N", help="write JSON, with up to N translations and their scores"
    )
    options.add_encoding(parser)
    options.add_languages(parser)
    options.add_search(parser)


def run(args: argparse.Namespace) -> None:
    from transformer_jax.inference.outputs import SKIPPED, text_of
    from transformer_jax.progress import progress_bar

    model = options.load_model(args)
    settings: dict[str, Any] = options.search_options(args) | {
        "prefix": args.prefix,
        "source_language": args.source_language,
        "target_language": args.target_language,
        "n_best": args.n_best,
        "details": not args.n_best,
    }
    if args.output not in streams.STANDARD:
        model.refuse_own_file(args.output)
    model.translate([], **settings)  # a wrong option is refused before the first line is waited for
    done = 0
    skipped = 0
    shows_bar = bool(args.input and args.output)
    with (
        streams.output_lines(args.output, args.input) as write,
        progress_bar("Translating", None, show=shows_bar) as update,
    ):
        for lines, where in streams.input_blocks(args.input, args.encoding, keeps_bad_bytes=args.skip_bad_lines):
            results = model.translate(lines, **settings, where=where)
            write([_as_json(result) if args.n_best else text_of(result) for result in results])
            skipped += sum(not result.translations if args.n_best else result == SKIPPED for result in results)
            done += len(lines)
            update(done, "lines")
    if skipped:
        log.warning(f"In all, {skipped:,} of {done:,} lines were skipped.")


def _as_json(best: "NBest") -> str:
    scores = list(map(streams.number_or_null, best.scores))
    return json.dumps({"translations": best.translations, "scores": scores}, ensure_ascii=False)
