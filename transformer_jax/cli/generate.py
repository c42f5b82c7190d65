"""Continue a prompt, or each line of a file, with a language model."""

import argparse
import collections
import reprlib
from typing import Any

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
    reading = parser.add_mutually_exclusive_group()
    reading.add_argument(
        "--special-tokens",
        action=argparse.BooleanOptionalAction,
        help="read a special token in a prompt, such as <|endoftext|>, as that token (default: as text)",
    )
    reading.add_argument("--token-ids", action="store_true", help="each prompt is token ids, as in '464 3290 318'")
    add_sampling(parser, default_tokens=128)


def add_sampling(parser: argparse.ArgumentParser, default_tokens: int) -> None:
    group = parser.add_argument_group("sampling (an imported model's own settings replace these defaults)")
    group.add_argument(
        "--max-tokens", type=options.count, metavar="N", help=f"default: {default_tokens}, if the model has room"
    )
    options.add_draws(group)
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument(
        "--stop", type=options.text, action="append", metavar="TEXT", help="end just before this text; may be repeated"
    )


def sampling_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_sampling`, as a model's methods take them."""
    return {name: getattr(args, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")}


def run(args: argparse.Namespace) -> None:
    from transformer_jax.tasks import LanguageModel

    if args.prompt is not None and args.encoding != "utf-8":
        raise InputError("--encoding is that of --input or stdin, so it does not go with --prompt")
    model = options.load_model(args)
    settings = sampling_settings(args) | {"special_tokens": args.special_tokens}
    model.require(LanguageModel, "generating")
    if args.prompt is not None:
        prompt = _token_ids(args.prompt, "the prompt") if args.token_ids else args.prompt
        for text in model.stream(prompt, **settings):
            print(text, end="", flush=True)
        print()
        return
    # How often each prompt has come so far, so that a repeated prompt gets a new sample in a later block too.
    repeats: collections.Counter[int] = collections.Counter()
    with streams.output_lines(None, args.input) as write:
        for lines, where in streams.input_blocks(args.input, args.encoding):
            prompts = [_token_ids(line, where(index)) if args.token_ids else line for index, line in enumerate(lines)]
            texts = model.generate(prompts, **settings, where=where, repeats=repeats)
            write([text.translate(ESCAPES) for text in texts])


def _token_ids(line: str, name: str) -> list[int]:
    """Reads `464 3290`, and `[464, 3290]` as Python and JSON print it."""
    try:
        return [int(word) for word in line.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{name}: --token-ids needs whole numbers, not {reprlib.repr(line)}") from None
