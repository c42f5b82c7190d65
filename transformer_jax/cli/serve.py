"""Serve a model over HTTP, with OpenAI's or LibreTranslate's routes."""

import argparse
import importlib.util
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from transformer_jax.cli import options
from transformer_jax.errors import InputError, memory_advice

if TYPE_CHECKING:
    from transformer_jax.server.service import Service

log = logging.getLogger(__name__)

KEY_VARIABLE = "TRANSFORMER_JAX_API_KEY"
LIBRARIES = ("prometheus_client", "starlette", "uvicorn")
MEMORY_ADVICE = "These need less: fewer --rows, a shorter --context, a narrower --dtype, or --mesh tensor=N."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--name", type=options.text, help="the model's name in requests (default: MODEL, without hf:)")
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs an API key")
    parser.add_argument("--port", type=_port, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    parser.add_argument("--api-key-file", type=Path, metavar="FILE", help=f"has the key (default: ${KEY_VARIABLE})")

    group = parser.add_argument_group("limits")
    group.add_argument("--rows", type=options.count, metavar="N", help="texts that are decoded at once (default: 16)")
    group.add_argument(
        "--context", type=options.count, metavar="N", help="tokens in a text (default: 2048, if the model has room)"
    )
    group.add_argument("--queue", type=options.count, default=2048, metavar="N", help="texts that wait (default: 2048)")
    group.add_argument(
        "--max-body", type=options.count, default=2**21, metavar="BYTES", help="of a request (default: 2 MiB)"
    )

    for side in "source", "target":
        parser.add_argument(
            f"--{side}-language",
            type=options.text,
            default="",
            metavar="L",
            help=f"a translator's only {side} language: requests for another are refused",
        )
    options.add_search(parser)


def run(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, LIBRARIES)):
        raise InputError('serving needs the serve extra: pip install ".[serve]"')
    from transformer_jax.server import listening
    from transformer_jax.server.access import Access

    address = listening.Address(args.host, args.port)
    access = Access(address.is_loopback, _api_key(args.api_key_file))
    if not (access.is_loopback or access.api_key):
        raise InputError(f"other machines can reach {args.host}, so it needs {KEY_VARIABLE} or --api-key-file")

    with address.bind() as bound:
        from transformer_jax.server.app import make_app

        with memory_advice(MEMORY_ADVICE):
            app = make_app(_service(args), access, args.queue, args.max_body)
        listening.serve(app, bound)


def _service(args: argparse.Namespace) -> "Service":
    """The model's routes, with all that they run compiled."""
    from transformer_jax.inference.capacity import Capacity
    from transformer_jax.inference.search import Search
    from transformer_jax.server.app import service_for
    from transformer_jax.server.translation import TranslationOptions
    from transformer_jax.tasks import Translation

    model = options.load_model(args)
    if args.prefix or args.source_language or args.target_language:
        model.require(Translation, "a prefix or a language")
    search_options = options.search_options(args)
    beams = search_options.pop("beams")
    search = Search.of(model.decode, beams, search_options)  # type: ignore[arg-type]
    translation = TranslationOptions(search, args.prefix, args.source_language, args.target_language)
    capacity = Capacity.of(model.config.max_length, args.rows, args.context)
    service = service_for(model, args.name or args.model.removeprefix("hf:"), capacity, translation)

    log.info(f"Compiling for {capacity.rows} rows and a context of {capacity.context:,} tokens.")
    model.warm_up(capacity.rows, capacity.context, beams, **search_options)
    return service


def _api_key(file: Path | None) -> str | None:
    """The key is never an argument, since any user of the machine can list those."""
    key = os.environ.get(KEY_VARIABLE) if file is None else file.read_text("ascii", errors="replace")
    if key is None:
        return None
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"the API key in {file or KEY_VARIABLE} must be one line of ASCII, and not empty")
    return key


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 65535, not {text!r}")
    return int(text)
