"""Arguments that several commands share."""

import argparse
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformer_jax.cli import compilation_cache, process
from transformer_jax.errors import InputError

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


def add_model(parser: argparse.ArgumentParser, computes: bool = True, several: bool = False) -> None:
    """Adds MODEL, or a list of `several`, and for a command that `computes` with it, the options of `load_model`."""
    forms = "a run folder, an exported or Hugging Face folder, or hf:NAME"
    if several:
        parser.add_argument("model", metavar="MODEL", nargs="+", help=f"{forms}. Several translators are an ensemble")
    else:
        parser.add_argument("model", metavar="MODEL", help=forms)
    parser.add_argument("--base", metavar="MODEL", help="the base of a LoRA run or PEFT adapter, if that has moved")
    if computes:
        choices = "auto", "float32", "bfloat16", "int8"
        parser.add_argument("--dtype", choices=choices, default="auto", help="of matrix products (auto: by the device)")
        parser.add_argument(
            "--mesh", type=mesh_sizes, metavar="AXIS=N,...", help="use all devices, as in data=-1 or tensor=4"
        )
        parser.add_argument(
            "--no-tune", dest="tune", action="store_false", help="on an accelerator, take the kernels without a trial"
        )


def load_model(args: argparse.Namespace) -> "Model":
    from transformer_jax.api import load

    further_models = args.model[1:] if isinstance(args.model, list) else []
    for file in filter(os.path.isfile, further_models):  # most likely text, given as other tools take it
        advice = f"join aligned files with a comma, as in {file},{args.corpus}" if "corpus" in args else "use --input"
        raise InputError(f"{file} is a file, and not a further model of an ensemble: {advice}")
    return load(args.model, args.dtype, args.mesh, args.tune, base=args.base)


def add_corpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="A,B for aligned files, a table, JSON, plain text, or tfds:")
    add_corpus_layout(parser)


def add_corpus_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns", default="", metavar="A,B", help="by name or number; A+B,C joins two (default: as in training)"
    )
    parser.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether a table's first row names its columns"
    )
    add_encoding(parser)


def add_prefix(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", type=text, default="", metavar="TEXT", help="goes before every source line")


def add_sentence_splitting(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--split-sentences",
        action=argparse.BooleanOptionalAction,
        help="take each sentence of a line by itself (default: if the model learnt from single sentences)",
    )


def add_skipping(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip-bad-lines",
        action="store_true",
        help="count and pass over lines that are too long or broken, and keep the output aligned (default: stop)",
    )


def add_search(parser: argparse.ArgumentParser) -> None:
    """Adds --prefix, and the options that `search_options` collects."""
    add_prefix(parser)
    parser.add_argument("--target-prefix", type=text, metavar="TEXT", help="every translation starts with it")
    add_sentence_splitting(parser)
    add_skipping(parser)

    group = parser.add_argument_group("beam search (defaults: the model's own)")
    group.add_argument("--beam", dest="beams", type=count, metavar="N", help="beams, 1 for greedy")
    group.add_argument("--alpha", type=float, metavar="A", help="the paper's length penalty: higher favours length")
    group.add_argument("--length-penalty", type=float, metavar="P", help="transformers' search, in place of --alpha")
    group.add_argument(
        "--early-stopping", type=_early_stopping, metavar="true|false|never", help="when transformers' search stops"
    )

    group = parser.add_argument_group("length and repetition (defaults: the model's own)")
    group.add_argument("--max-tokens", type=count, metavar="N", help="the most in a translation, with its end token")
    group.add_argument("--extra-length", type=int, metavar="N", help="the most tokens beyond the source's length")
    group.add_argument("--min-tokens", type=count, metavar="N", help="the fewest before the end token")
    group.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help="no N tokens come twice; 0 allows any")
    group.add_argument("--repetition-penalty", type=float, metavar="P", help="above 1 discourages repeated tokens")

    group = parser.add_argument_group("sampling, in place of beam search")
    add_draws(group)
    group.add_argument("--seed", type=int, metavar="S", help="default: 0")


def add_draws(group: "argparse._ActionsContainer") -> None:
    """Adds the settings by which a token is drawn."""
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 1)")
    group.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens (default: 0, all)")
    group.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that sum to P (default: 1)")


def search_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_search` but for --prefix, as keywords of `Model.translate` and `Model.evaluate`."""
    from transformer_jax.inference.search_options import SearchOptions

    return {name: getattr(args, name) for name in ("beams", *SearchOptions.__annotations__)}


def _early_stopping(value: str) -> bool | str:
    return {"true": True, "false": False}.get(value.lower(), value)


def add_languages(parser: argparse.ArgumentParser) -> None:
    for side in "source", "target":
        parser.add_argument(
            f"--{side}-language",
            type=text,
            default="",
            metavar="L",
            help=f"a multilingual model's code for the {side} language (default: the model's own)",
        )


def add_scoring(parser: argparse.ArgumentParser, reference_help: str) -> None:
    """Adds the options of BLEU and chrF."""
    parser.add_argument(
        "--reference", action="append", default=[], metavar="FILE", help=f"{reference_help}; may be repeated"
    )
    parser.add_argument(
        "--bleu-tokenizer",
        default="auto",
        metavar="NAME",
        help="sacreBLEU's 13a, intl, zh, char, none, ja-mecab or ko-mecab (default: by the references' script)",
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
