"""A job's training and validation text."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus, open_corpus, open_validation
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.tasks.sentences import SINGLE_SHARE, single_sentence_share

log = logging.getLogger(__name__)

SAMPLED_SOURCES = 10_000


class Corpora(NamedTuple):
    train: Corpus
    val: Corpus | None
    absolute_names: dict[str, str]  # by setting


def open_corpora(config: Config, resumed: RunRecord | None = None, chosen: Collection[str] = ()) -> Corpora:
    """`chosen` are the settings that the user gave. A corpus that is not among them is where the run left it."""
    data = config.data
    if not data.train:
        raise InputError("this config has no corpus of its own: give one with --config.data.train=CORPUS")
    absolute_names = {}

    def find(key: str, name: str, opener: Callable[[str], Corpus]) -> Corpus:
        if resumed and key not in chosen and name == resumed.settings.get(key):
            corpus = _find_again(key, [resumed.absolute_names[key], name], opener)
        else:
            corpus = opener(name)
        absolute_names[key] = corpus.absolute_name
        return corpus

    options = data.columns, data.header, data.encoding
    legacy = bool(resumed and resumed.legacy)
    train = find("data.train", data.train, lambda name: open_corpus(name, config.model.kind, *options, legacy=legacy))
    if not isinstance(data.val, str):
        return Corpora(*hold_out(train, data.val), absolute_names)
    val = find("data.val", data.val, lambda name: open_validation(name, train)) if data.val else None
    return Corpora(train, val, absolute_names)


def _find_again(key: str, names: list[str], opener: Callable[[str], Corpus]) -> Corpus:
    """Where it was, or else by the name it was given, as a project's folder may have moved with the run in it."""
    problems = []
    for name in names:
        try:
            return opener(name)
        except InputError as error:
            problems.append(error)
    raise InputError(f"this run's {key} cannot be opened ({problems[0]}): say where it is with --config.{key}=CORPUS")


def columns_of_base(corpus: Corpus, kind: str, base_columns: str) -> str | None:
    """`data.columns` for a table that has the two columns of a model's own training the other way round."""
    return corpus.columns_in_direction_of(base_columns)


def with_sentence_splitting(config: Config, corpus: Corpus) -> Config:
    """Settles `decode.split_sentences`, if nobody has, by an even sample of a translator's training sources."""
    if config.model.kind != "encoder-decoder" or config.decode.split_sentences is not None:
        return config
    sample: list[str] = []
    stride = 1
    for index, example in enumerate(corpus.read()):
        if index % stride == 0:
            sample.append(example.texts[0])
            if len(sample) > SAMPLED_SOURCES:
                sample = sample[::2]
                stride *= 2
    share = single_sentence_share(sample)
    splits = share >= SINGLE_SHARE
    log.info(
        f"{share:.1%} of the sources are single sentences, so the model will translate a line "
        f"{'sentence by sentence' if splits else 'whole'}. decode.split_sentences overrides that."
    )
    decode = dataclasses.replace(config.decode, split_sentences=splits)
    return dataclasses.replace(config, decode=decode)
