"""A job's training and validation text."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from transformer_jax.config import corpus_lists
from transformer_jax.config.corpus_lists import CorpusEntry
from transformer_jax.config.schema import Config
from transformer_jax.data import mixture_text
from transformer_jax.data.corpus import Corpus, open_corpus, open_validation
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.tasks import task_class

log = logging.getLogger(__name__)

Opener = Callable[[str, Any], Corpus]  # takes a CORPUS and its stored layout, if it has one


class NamedCorpus(NamedTuple):
    """A corpus of a mixture, or a validation set."""

    name: str  # empty for the only one, unless the user named it
    corpus: Corpus  # in its direction, and with its prefix
    prefix: str
    is_reversed: bool
    weight: float | None  # none: by its size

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
    finder = _Finder(config, resumed, chosen)
    as_read = finder.training_corpora(base_columns)
    weights = _entry_weights(data.train_entries, by_size=True)
    names = _names(data.train_entries)

    mixture = []
    validation_sets = []
    for name, corpus, entry, weight in zip(names, as_read, data.train_entries, weights, strict=True):
        if isinstance(data.val, float):  # before any reversal, so that a pair is held out in both directions
            corpus, held_out = hold_out(corpus, data.val)
            validation_sets.append(_as_entry_says(name, held_out, entry, weight))
        mixture.append(_as_entry_says(name, corpus, entry, weight))
    if not validation_sets:
        validation_sets = finder.validation_sets(as_read)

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


def _entry_weights(entries: Sequence[CorpusEntry], by_size: bool) -> list[float | None]:
    """An entry without a weight has 1, unless none has any and they go `by_size`."""
    if by_size and all(entry.weight is None for entry in entries):
        return [None] * len(entries)
    return [1.0 if entry.weight is None else entry.weight for entry in entries]


def _weights(mixture: Sequence[NamedCorpus]) -> list[float] | None:
    return [member.weight for member in mixture if member.weight is not None] or None


def _as_entry_says(name: str, corpus: Corpus, entry: CorpusEntry, weight: float | None) -> NamedCorpus:
    prefix = entry.prefix or ""
    if entry.reverse:
        corpus = mixture_text.reverse(corpus)
    return NamedCorpus(name, corpus.with_prefix(prefix), prefix, entry.reverse, weight)


class _Finder:
    """Opens the corpora that the settings name, and keeps where each is and how it is read, for the run to store."""

    def __init__(self, config: Config, resumed: RunRecord | None, chosen: Collection[str]) -> None:
        self._data = config.data
        self._example_format = task_class(config.model).example_format
        self._resumed = resumed
        self._chosen = chosen
        self.absolute_names: dict[str, str] = {}
        self.layouts: dict[str, Any] = {}

    def training_corpora(self, base_columns: Mapping[str, str] | None) -> list[Corpus]:
        """The corpus of each entry, not yet reversed. Tables with one prefix and the same columns go one way."""
        if base_columns is None:
            base_columns = self._stored_layout("train.init_from") or {}
        if base_columns:
            self.layouts["train.init_from"] = dict(base_columns)
        earlier_columns: dict[str, str] = {}  # by prefix
        corpora = []
        for index, entry in enumerate(self._data.train_entries):
            columns = entry.columns or self._data.columns
            corpus = self._find("train", index, functools.partial(self._open, columns))
            if not entry.reverse:
                prefix = entry.prefix or ""
                trained_on = earlier_columns.get(prefix) or base_columns.get(prefix, "")
                if not columns and (turned := corpus.columns_in_direction_of(trained_on)):
                    log.info(f"{corpus.name} is read as {turned}, the direction of the text before it.")
                    corpus = self._find("train", index, functools.partial(self._open, turned))
                earlier_columns[prefix] = earlier_columns.get(prefix) or corpus.columns
            corpora.append(corpus)
        return corpora

    def validation_sets(self, training_corpora: Sequence[Corpus]) -> list[NamedCorpus]:
        entries = self._data.val_entries
        weights = _entry_weights(entries, by_size=False)
        sets = []
        for index, (name, entry, weight) in enumerate(zip(_names(entries), entries, weights, strict=True)):
            if entry.prefix is None:
                entry = dataclasses.replace(entry, prefix=self._only_prefix(entry))
            if entry.columns:
                opener: Opener = functools.partial(self._open, entry.columns)
            else:
                opener = functools.partial(_open_like_one_of, self._examples_for(entry, training_corpora))
            sets.append(_as_entry_says(name, self._find("val", index, opener), entry, weight))
        return sets

    def _only_prefix(self, entry: CorpusEntry) -> str:
        """The prefix of a validation set that names none: the one that all training has, or else none."""
        prefixes = list(dict.fromkeys(entry.prefix or "" for entry in self._data.train_entries))
        if "" in prefixes:
            return ""
        if len(prefixes) > 1:
            raise InputError(
                f"data.val must say which of the prefixes {', '.join(map(repr, prefixes))} {entry.corpus} takes, "
                f'as in [{{"corpus": "{entry.corpus}", "prefix": "{prefixes[0]}"}}]'
            )
        return prefixes[0]

    def _examples_for(self, entry: CorpusEntry, training_corpora: Sequence[Corpus]) -> list[Corpus]:
        """The training corpora that a validation set may be read like: those with its prefix, if there are any."""
        training = list(zip(self._data.train_entries, training_corpora, strict=True))
        alike = [(other, corpus) for other, corpus in training if (other.prefix or "") == entry.prefix] or training
        if isinstance(self._data.val, str) and all(other.reverse for other, _ in alike):
            raise InputError(
                f"data.val must say whether {entry.corpus} is reversed as the training text is, "
                f'as in [{{"corpus": "{entry.corpus}", "reverse": true}}]'
            )
        alike.sort(key=lambda pair: pair[0].reverse != entry.reverse)
        return [corpus if other.reverse == entry.reverse else mixture_text.reverse(corpus) for other, corpus in alike]

    def _open(self, columns: str, name: str, stored_layout: Any) -> Corpus:
        return open_corpus(
            name,
            self._example_format,
            columns,
            self._data.header,
            self._data.encoding,
            legacy=bool(self._resumed and self._resumed.legacy),
            stored=stored_layout,
            label=self._data.label,
        )

    def _find(self, field: str, index: int, opener: Opener) -> Corpus:
        """Opens an entry of `data.train` or `data.val`."""
        setting = f"data.{field}"
        value = getattr(self._data, field)
        is_listed = isinstance(value, tuple)
        key = f"{setting}.{index + 1}" if is_listed else setting
        name = value[index].corpus if is_listed else value
        stored_layout = self._stored_layout(key)

        if self._resumed and setting not in self._chosen and value == _stored_value(self._resumed, field):
            names = [self._resumed.absolute_names[key], name]  # a project's folder may have moved with the run in it
            try:
                corpus = mixture_text.first_that_opens(
                    [functools.partial(opener, name, stored_layout) for name in names]
                )
            except InputError as error:
                raise InputError(
                    f"this run's {setting} cannot be opened ({error}): "
                    f"say where it is with --config.{setting}={'LIST' if is_listed else 'CORPUS'}"
                ) from None
        else:
            corpus = opener(name, stored_layout)
        self.absolute_names[key] = corpus.absolute_name
        self.layouts[key] = corpus.stored_layout()
        return corpus

    def _stored_layout(self, key: str) -> Any:
        return self._resumed.layouts.get(key) if self._resumed else None


def _stored_value(record: RunRecord, field: str) -> Any:
    value = record.settings.get(f"data.{field}")
    return corpus_lists.read_list(field, value) if corpus_lists.is_list(value) else value


def _open_like_one_of(training_corpora: Sequence[Corpus], name: str, stored_layout: Any) -> Corpus:
    return mixture_text.first_that_opens(
        [functools.partial(open_validation, name, train, stored_layout) for train in training_corpora]
    )


def with_sentence_splitting(config: Config, corpus: Corpus) -> Config:
    """The config with `decode.split_sentences` decided from the training text, unless it is already set."""
    if config.decode.split_sentences is not None:
        return config
    splits = task_class(config.model).splits_sentences(corpus)
    return dataclasses.replace(config, decode=dataclasses.replace(config.decode, split_sentences=splits))
