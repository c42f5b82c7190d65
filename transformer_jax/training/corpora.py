"""A job's training and validation text."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from transformer_jax.config import corpus_lists
from transformer_jax.config.corpus_lists import CorpusEntry
from transformer_jax.config.draft import with_values
from transformer_jax.config.schema import Config
from transformer_jax.data import mixture_text
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.tasks import task_class
from transformer_jax.training.corpus_finder import CorpusFinder


class NamedCorpus(NamedTuple):
    """A corpus of a mixture, or a validation set."""

    name: str  # empty for the only one, unless the user named it
    corpus: Corpus  # in its direction, and with its prefix
    prefix: str
    is_reversed: bool
    weight: float | None  # none: by its size
    as_read: Corpus  # before its prefix and its direction

    @property
    def title(self) -> str:
        """Its name and what it is, for the log."""
        details = [self.corpus.name]
        if self.is_reversed:
            details.append("reversed")
        if self.prefix:
            details.append(f"after {self.prefix!r}")
        return f"{self.name} ({', '.join(details)})"


class Corpora(NamedTuple):
    train: Corpus  # all the training text
    sample: Corpus  # that text in the proportions of training, for the tokenizer
    mixture: list[NamedCorpus]  # the corpora that it is made of, which may be only one
    validation_sets: list[NamedCorpus]
    absolute_names: dict[str, str]  # by setting
    layouts: dict[str, Any]  # how each was read, by setting

    @property
    def weights(self) -> list[float] | None:
        """Those of the mixture, or None if its shares follow the sizes."""
        return _weights(self.mixture)


def open_corpora(
    config: Config,
    resumed: RunRecord | None = None,
    chosen: Collection[str] = (),
    base_columns: Mapping[str, str] | None = None,
) -> Corpora:
    """Opens `data.train` and `data.val`. One that the user has not `chosen` anew is where a `resumed` run left it.

    `base_columns` are those that `train.init_from` was trained on, by prefix. A list's tables follow their direction.
    """
    data = config.data
    if not data.train:
        raise InputError("this config has no corpus of its own: give one with --config.data.train=CORPUS")
    if config.model.head == "none":
        raise InputError(
            "this encoder has no head, so it cannot be trained on masked text. To train a classifier, name the column "
            "of labels with --config.data.label=COLUMN"
        )
    _refuse_translators_keys(config)
    finder = CorpusFinder(config, resumed, chosen)
    as_read = finder.training_corpora(base_columns)
    is_by_size = all(entry.weight is None for entry in data.train_entries)

    mixture = []
    validation_sets = []
    for name, corpus, entry in zip(_names(data.train_entries), as_read, data.train_entries, strict=True):
        weight = None if is_by_size else _weight(entry)
        if isinstance(data.val, float):  # before any reversal, so that a pair is held out in both directions
            corpus, held_out = hold_out(corpus, data.val)
            validation_sets.append(_as_entry_says(name, held_out, entry, weight))
        mixture.append(_as_entry_says(name, corpus, entry, weight))
    for name, (entry, corpus) in zip(_names(data.val_entries), finder.validation_corpora(as_read), strict=True):
        validation_sets.append(_as_entry_says(name, corpus, entry, _weight(entry)))

    corpora = [member.corpus for member in mixture]
    train = sample = corpora[0]
    if len(corpora) > 1:
        train = mixture_text.join("data.train", corpora, _weights(mixture))
        sample = mixture_text.sample(train, corpora, _weights(mixture))
    return Corpora(train, sample, mixture, validation_sets, finder.absolute_names, finder.layouts)


def _refuse_translators_keys(config: Config) -> None:
    if task_class(config.model).translates:
        return
    for setting, entries in ("data.train", config.data.train_entries), ("data.val", config.data.val_entries):
        for number, entry in enumerate(entries, 1):
            if entry.prefix or entry.reverse:
                key = "prefix" if entry.prefix else "reverse"
                reason = f"{key} is for a translator, whose model.kind is encoder-decoder"
                raise InputError(f"{setting} has a bad entry {number}: {reason}")


def _names(entries: Sequence[CorpusEntry]) -> list[str]:
    return corpus_lists.entry_names(entries) if len(entries) > 1 else [entry.name for entry in entries]


def _weight(entry: CorpusEntry) -> float:
    return 1.0 if entry.weight is None else entry.weight


def _weights(mixture: Sequence[NamedCorpus]) -> list[float] | None:
    return [member.weight for member in mixture if member.weight is not None] or None


def _as_entry_says(name: str, corpus: Corpus, entry: CorpusEntry, weight: float | None) -> NamedCorpus:
    prefix = entry.prefix or ""
    directed = mixture_text.reverse(corpus) if entry.reverse else corpus
    return NamedCorpus(name, directed.with_prefix(prefix), prefix, entry.reverse, weight, corpus)


def with_sentence_splitting(config: Config, corpus: Corpus) -> Config:
    """The config with `decode.split_sentences` decided from the training text, unless it is already set."""
    if config.decode.split_sentences is not None:
        return config
    splits = task_class(config.model).splits_sentences(corpus)
    return with_values(config, {"decode.split_sentences": splits})
