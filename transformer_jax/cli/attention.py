"""Draw what every layer and head attends to in a text."""

import argparse

from transformer_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("text", type=options.text, metavar="TEXT")
    parser.add_argument("--output", required=True, metavar="FILE", help="a .png or .svg, or an interactive .html page")
    options.add_languages(parser)


def run(args: argparse.Namespace) -> None:
    from transformer_jax.tools.pictures import draw

    draw.file_format(args.output)  # refuses a wrong name before the model is loaded
    model = options.load_model(args)
    model.refuse_own_file(args.output)
    draw.check_length(len(model.tokenizer.encode([args.text])[0]))
    maps = model.attention(args.text, source_language=args.source_language, target_language=args.target_language)
    draw.draw_attention(maps, args.output)
