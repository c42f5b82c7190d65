"""Arguments that several commands share."""

import argparse
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from transformer_jax.cli import compilation_cache, process

if TYPE_CHECKING:
    from transformer_jax.inference.model import Model

OVERRIDE = "--config."


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments. A bare key means true."""
    others = []
    overrides = {}
    pending = list(argv)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith(OVERRIDE):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if equals:
            overrides[key] = value
        elif pending and not pending[0].startswith("--"):
            overrides[key] = pending.pop(0)
        else:
            overrides[key] = "true"
    return others, overrides


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def text(value: str) -> str:
    value.encode()  # bytes that are not UTF-8 raise a ValueError, which argparse reports
    return value


def mesh_sizes(value: str) -> dict[str, int]:
    try:
        return {axis.strip(): int(size) for axis, size in (part.split("=") for part in value.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"must look like data=2,tensor=4, not {value!r}") from None


def add_model(parser: argparse.ArgumentParser, computes: bool = True) -> None:
    """Adds MODEL, and for a command that `computes` with it, the options of `load_model`."""
    parser.add_argument("model", metavar="MODEL", help="a run folder, an exported or Hugging Face folder, or hf:NAME")
    parser.add_argument("--base", metavar="MODEL", help="the base of a LoRA run or PEFT adapter, if that has moved")
    if computes:
        choices = "auto", "float32", "bfloat16"
        parser.add_argument("--dtype", choices=choices, default="auto", help="of matrix products (auto: by the device)")
        parser.add_argument(
            "--mesh", type=mesh_sizes, metavar="AXIS=N,...", help="use all devices, as in data=-1 or tensor=4"
        )
        parser.add_argument(
            "--no-tune", dest="tune", action="store_false", help="on an accelerator, take the kernels without a trial"
        )


def load_model(args: argparse.Namespace) -> "Model":
    from transformer_jax.api import load

    return load(args.model, args.dtype, args.mesh, args.tune, base=args.base)


def add_corpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="A,B for aligned files, a table, JSON, plain text, or tfds:")
    parser.add_argument(
        "--columns", default="", metavar="A,B", help="by name or number; A+B,C joins two (default: as in training)"
    )
    parser.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether a table's first row names its columns"
    )
    add_encoding(parser)


def add_prefix(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", type=text, default="", metavar="TEXT", help="goes before every source line")


def add_beam_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--beam", type=count, metavar="N", help="beams, 1 for greedy (default: the model's own)")
    add_prefix(parser)
    parser.add_argument(
        "--split-sentences",
        action=argparse.BooleanOptionalAction,
        help="translate each sentence of a line by itself (default: if the model learnt from single sentences)",
    )


def add_languages(parser: argparse.ArgumentParser) -> None:
    for side in "source", "target":
        parser.add_argument(
            f"--{side}-language",
            type=text,
            default="",
            metavar="L",
            help=f"a multilingual model's code for the {side} language (default: the model's own)",
        )


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help="of the input (default: utf-8)")


def add_config(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--config", default=default, metavar="NAME|FILE", help=f"a recipe (default: {default})")
    parser.epilog = "Change any setting with --config.SECTION.KEY=VALUE, such as --config.data.train=train.en,train.de"


def add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (each is needed only if the launcher does not say it)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num-processes", type=count, metavar="N", help="1 works alone, under any launcher")
    group.add_argument("--process-id", type=int, metavar="I")


def join_hosts(args: argparse.Namespace) -> bool:
    """Joins the other hosts, if there are any, and returns whether this one is the leader, which prints."""
    import jax

    from transformer_jax.parallel import hosts

    hosts.join(args.coordinator, args.num_processes, args.process_id)
    if jax.distributed.is_initialized():
        process.keep_stdout_for_results()
    if not hosts.is_leader():
        logging.getLogger("transformer_jax").setLevel(logging.ERROR)
    if jax.process_count() > 1:
        compilation_cache.use_only_if_shared()
    return hosts.is_leader()
