"""Write a model to a folder of its own, without its optimizer state."""

import argparse

from transformer_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, computes=False)
    parser.add_argument("folder", metavar="DIR", help="new or empty")
    parser.add_argument(
        "--format",
        choices=("native", "huggingface", "peft", "ctranslate2"),
        default="native",
        help="peft writes a LoRA run's adapter alone, and the others merge it into its base",
    )
    parser.add_argument("--average", type=options.count, metavar="N", help="the mean of a run's last N checkpoints")


def run(args: argparse.Namespace) -> None:
    from transformer_jax.storage.model_io import export_model, read_model

    export_model(read_model(args.model, args.average, args.base), args.folder, args.format)
