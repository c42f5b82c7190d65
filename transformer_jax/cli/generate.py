"""Continue a prompt, or each line of a file, with a language model."""

import argparse
import collections

from transformer_jax.cli import options, streams
from transformer_jax.errors import InputError

# Each answer takes one line, so a backslash and every character that some reader ends a line at are escaped.
ESCAPES = {ord(c): repr(c)[1:-1] for c in "\\\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", type=options.text, metavar="TEXT", help="its continuation is printed as it comes")
    source.add_argument("--input", metavar="FILE", help="a prompt per line (default: stdin), answered a line each")
    options.add_encoding(parser)
    group = parser.add_argument_group("sampling (an imported model's own settings replace these defaults)")
    group.add_argument("--max-tokens", type=options.count, metavar="N", help="default: 128, if the model has room")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 1)")
    group.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens (default: 0, all)")
    group.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that sum to P (default: 1)")
    parser.add_argument("--seed", type=int, default=0, metavar="S")


def run(args: argparse.Namespace) -> None:
    from transformer_jax.tasks import LanguageModel

    if args.prompt is not None and args.encoding != "utf-8":
        raise InputError("--encoding is that of --input or stdin, so it does not go with --prompt")
    model = options.load_model(args)
    sampling = args.max_tokens, args.temperature, args.top_k, args.top_p, args.seed
    model.require(LanguageModel, "generating")
    if args.prompt is not None:
        for text in model.stream(args.prompt, *sampling):
            print(text, end="", flush=True)
        print()
        return
    # How often each prompt has come so far, so that a repeated prompt gets a new sample in a later block too.
    repeats: collections.Counter[int] = collections.Counter()
    with streams.output_lines(None, args.input) as write:
        for prompts, where in streams.input_blocks(args.input, args.encoding):
            texts = model.generate(prompts, *sampling, where=where, repeats=repeats)
            write([text.translate(ESCAPES) for text in texts])
