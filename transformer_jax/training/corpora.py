"""A job's training and validation text."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus, open_corpus, open_validation
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.tasks import task_class


class Corpora(NamedTuple):
    train: Corpus
    val: Corpus | None
    absolute_names: dict[str, str]  # by setting
    layouts: dict[str, Any]  # how each was read, by setting


def open_corpora(config: Config, resumed: RunRecord | None = None, chosen: Collection[str] = ()) -> Corpora:
    """Opens `data.train` and `data.val`. One that the user has not `chosen` anew is where a `resumed` run left it."""
    data = config.data
    if not data.train:
        raise InputError("this config has no corpus of its own: give one with --config.data.train=CORPUS")
    if config.model.head == "none":
        raise InputError(
            "this encoder has no head, so it cannot be trained on masked text. To train a classifier, name the column "
            "of labels with --config.data.label=COLUMN"
        )
    absolute_names = {}
    layouts = {}
    stored_layouts = resumed.layouts if resumed else {}

    def find(key: str, name: str, opener: Callable[[str], Corpus]) -> Corpus:
        if resumed and key not in chosen and name == resumed.settings.get(key):
            corpus = _find_again(key, [resumed.absolute_names[key], name], opener)
        else:
            corpus = opener(name)
        absolute_names[key] = corpus.absolute_name
        layouts[key] = corpus.stored_layout()
        return corpus

    def open_training(name: str) -> Corpus:
        example_format = task_class(config.model).example_format
        legacy = bool(resumed and resumed.legacy)
        stored = stored_layouts.get("data.train")
        return open_corpus(
            name,
            example_format,
            data.columns,
            data.header,
            data.encoding,
            legacy=legacy,
            stored=stored,
            label=data.label,
        )

    train = find("data.train", data.train, open_training)
    val = None
    if not isinstance(data.val, str):
        train, val = hold_out(train, data.val)
    elif data.val:
        val = find("data.val", data.val, lambda name: open_validation(name, train, stored_layouts.get("data.val")))
    return Corpora(train, val, absolute_names, layouts)


def _find_again(key: str, names: list[str], opener: Callable[[str], Corpus]) -> Corpus:
    """Opens a corpus by the first name that works, as a project's folder may have moved with the run in it."""
    problems = []
    for name in names:
        try:
            return opener(name)
        except InputError as error:
            problems.append(error)
    raise InputError(f"this run's {key} cannot be opened ({problems[0]}): say where it is with --config.{key}=CORPUS")


def with_sentence_splitting(config: Config, corpus: Corpus) -> Config:
    """The config with `decode.split_sentences` decided from the training text, unless it is already set."""
    if config.decode.split_sentences is not None:
        return config
    splits = task_class(config.model).splits_sentences(corpus)
    return dataclasses.replace(config, decode=dataclasses.replace(config.decode, split_sentences=splits))
