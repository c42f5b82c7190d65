"""Train a model, or resume the run in its folder."""

import argparse
import dataclasses
import shlex
import shutil
import sys
from pathlib import Path

from transformer_jax.cli import options
from transformer_jax.errors import InputError

DEFAULT_RECIPE = "demo"
SHOWN_SENTENCES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser, default=DEFAULT_RECIPE)
    parser.set_defaults(config=None)
    parser.add_argument(
        "--workdir", metavar="DIR", help="the run folder; alone, it resumes that run (default: runs/NAME)"
    )
    options.add_hosts(parser)


def run(args: argparse.Namespace) -> int:
    from transformer_jax.config.recipes import read_draft

    name = args.config or DEFAULT_RECIPE
    workdir = args.workdir or f"runs/{Path(name).stem}"
    draft = read_draft(name, args.overrides)
    if draft.values["train.branch_from"] and not args.workdir:
        raise InputError("a branch needs a folder of its own: name one with --workdir")
    if args.workdir and not args.config:
        draft = dataclasses.replace(draft, config_given=False)
    is_leader = options.join_hosts(args)
    from transformer_jax.training.driver import train
    from transformer_jax.training.stopping import TrainingInterrupted

    try:
        train(draft, workdir)
    except TrainingInterrupted as interruption:
        return 128 + interruption.signal
    if is_leader and _translates_the_demo(workdir):
        _show_demo(workdir)
    return 0


def _translates_the_demo(workdir: str) -> bool:
    from transformer_jax.storage.run import RunFolder
    from transformer_jax.tasks import task_class

    description = RunFolder(workdir).description()
    assert description and description.run
    settings = description.run.settings
    is_translator = task_class(description.model).translates
    return is_translator and settings.get("data.train") == "demo:train" and not settings.get("data.columns")


def _show_demo(workdir: str) -> None:
    from transformer_jax.api import load
    from transformer_jax.data import demo
    from transformer_jax.evaluation.bleu import translation_scores

    sources, references = zip(*demo.pairs("test"), strict=True)
    outputs = load(workdir).translate(sources, warn=False)
    with_a_pronoun = [(source, output) for source, output in zip(sources, outputs, strict=True) if " it" in source]
    print("\nSentences that the model never saw:\n")
    for source, output in with_a_pronoun[:SHOWN_SENTENCES]:
        print(f"  {source}\n  {output}\n")
    bleu = translation_scores(outputs, references)["bleu"]
    print(f"BLEU {bleu:.1f} on {len(sources)} such sentences. Try next:\n")
    print(f'  echo "The girl buys the lamp because it is cheap." | {_command()} translate {shlex.quote(workdir)}')


def _command() -> str:
    """The command as it must be typed, whether or not this environment is active."""
    script = Path(sys.executable).with_name("transformer-jax")
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m transformer_jax"
    if shutil.which(script.name) == str(script):
        return script.name
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))
