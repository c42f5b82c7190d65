"""Translate a line at a time, from a file or a pipe."""

import argparse

from transformer_jax.cli import options, streams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    parser.add_argument("--input", metavar="FILE", help="default: stdin")
    parser.add_argument("--output", metavar="FILE", help="default: stdout")
    options.add_encoding(parser)
    options.add_languages(parser)
    options.add_search(parser)


def run(args: argparse.Namespace) -> None:
    from transformer_jax.progress import progress_bar
    from transformer_jax.tasks import Translation

    model = options.load_model(args)
    # A wrong language is refused before the first line is waited for.
    model.require(Translation, "translating").in_direction(args.source_language, args.target_language)
    for name in args.model:
        streams.refuse_model_file(args.output, name, model.tokenizer.files())
    done = 0
    shows_bar = bool(args.input and args.output)
    with (
        streams.output_lines(args.output, args.input) as write,
        progress_bar("Translating", None, show=shows_bar) as update,
    ):
        for lines, where in streams.input_blocks(args.input, args.encoding):
            translations = model.translate(
                lines,
                prefix=args.prefix,
                source_language=args.source_language,
                target_language=args.target_language,
                where=where,
                **options.search_options(args),
            )
            write(translations)
            done += len(lines)
            update(done, "lines")
