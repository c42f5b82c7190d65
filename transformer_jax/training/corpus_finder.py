"""Finding the corpora of `data.train` and `data.val`, and deciding how each is read."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from transformer_jax.config import corpus_lists
from transformer_jax.config.corpus_lists import CorpusEntry
from transformer_jax.config.schema import Config
from transformer_jax.data import mixture_text
from transformer_jax.data.corpus import Corpus, open_corpus, open_validation
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.tasks import task_class

log = logging.getLogger(__name__)

Opener = Callable[[str, Any], Corpus]  # takes a CORPUS and its stored layout, if it has one


class CorpusFinder:
    """Opens the corpora that the settings name, and keeps where each is and how it is read, for the run to store."""

    def __init__(self, config: Config, resumed: RunRecord | None, chosen: Collection[str]) -> None:
        self._data = config.data
        self._example_format = task_class(config.model).example_format
        self._is_fine_tuning = bool(config.train.init_from)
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

    def validation_corpora(self, training_corpora: Sequence[Corpus]) -> list[tuple[CorpusEntry, Corpus]]:
        """Each entry of `data.val` with its prefix filled in, and its corpus, not yet reversed."""
        opened = []
        for index, entry in enumerate(self._data.val_entries):
            entry = dataclasses.replace(entry, prefix=self._validation_prefix(entry))
            if entry.columns:
                opener: Opener = functools.partial(self._open, entry.columns)
            else:
                opener = functools.partial(_open_like_one_of, self._read_alike(entry, training_corpora))
            opened.append((entry, self._find("val", index, opener)))
        return opened

    def _validation_prefix(self, entry: CorpusEntry) -> str:
        """A validation set's own prefix, or else the one that all training has, or else none."""
        prefixes = list(dict.fromkeys(other.prefix or "" for other in self._data.train_entries))
        if "" in prefixes or entry.prefix in prefixes:
            return entry.prefix or ""
        if entry.prefix is None and len(prefixes) == 1:
            return prefixes[0]
        if entry.prefix is not None and self._is_fine_tuning:  # the base may know it
            return entry.prefix
        raise InputError(
            f"data.val must say which of the prefixes {', '.join(map(repr, prefixes))} {entry.corpus} takes, "
            f'as in [{{"corpus": "{entry.corpus}", "prefix": "{prefixes[0]}"}}]'
        )

    def _read_alike(self, entry: CorpusEntry, training_corpora: Sequence[Corpus]) -> list[Corpus]:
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
