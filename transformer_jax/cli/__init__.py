"""The `transformer-jax` command. Each command imports what it needs only when it runs, so `--help` is quick."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from transformer_jax.cli import (
    attention,
    benchmark,
    chat,
    check,
    compare,
    evaluate,
    export,
    generate,
    interrupts,
    options,
    plan,
    process,
    score,
    serve,
    train,
    translate,
)
from transformer_jax.errors import DeviceLostError, InputError, memory_advice

# A command is a module with `add_arguments(parser)` and `run(args)`. Its docstring is its line in `--help`.
COMMANDS = (
    train, translate, generate, chat, serve, evaluate, compare, score, attention, export, plan, benchmark, check
)  # fmt: skip
MEMORY_ADVICE = "These need less: --dtype int8 or bfloat16, a smaller --beam, or --mesh tensor=N on several devices."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Without `argv` it takes the process's own arguments."""
    if argv is None:
        process.restart_with_tuned_malloc()
        process.skip_garbage_collection_at_exit()
        argv = sys.argv[1:]
    args = parse_arguments(argv)
    try:
        process.set_up()
        # `plan` runs no kernel, and must set up its virtual devices before JAX loads.
        interpreter = contextlib.nullcontext() if args.run is plan.run else process.interpreter()
        with interrupts.stopping_at_ctrl_c(), interpreter, memory_advice(MEMORY_ADVICE):
            return args.run(args) or 0
    except BrokenPipeError:  # the reader has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if isinstance(error, DeviceLostError):
            os._exit(1)  # an ordinary exit would wait for the device
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns a command's arguments, with its function in `run` and its `--config.KEY` settings in `overrides`."""
    parser = argparse.ArgumentParser("transformer-jax", description="Train and use Transformers in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    arguments, overrides = options.split_overrides(argv)
    args = parser.parse_args(arguments)
    if overrides and "config" not in args:
        parser.error(f"this command takes no --config.{next(iter(overrides))}")
    args.overrides = overrides
    return args
