"""The prefixes and the directions that a model is trained with, and how fine-tuning keeps to those of its base."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.training.corpora import Corpora, open_corpora

log = logging.getLogger(__name__)


def open_like_base(
    config: Config, base: SavedModel | None, restarted: RunRecord | None, chosen: Collection[str]
) -> tuple[Config, Corpora]:
    """A new run's corpora, and its config with the prefix and the direction of `base` where the user chose none."""
    base_prefixes = (base.prefixes or {"": [base.columns]}) if base else {}
    base_columns = {prefix: columns[0] for prefix, columns in base_prefixes.items() if any(columns)}
    is_list = not isinstance(config.data.train, str)

    def opened(**changes: Any) -> tuple[Config, Corpora]:
        changed = dataclasses.replace(config, data=dataclasses.replace(config.data, **changes))
        return changed, open_corpora(changed, restarted, chosen, base_columns if is_list else {})

    config, corpora = opened()
    if prefix := _missing_prefix(config, corpora, Prefixes(trained=base_prefixes), chosen):
        log.info(f"{config.train.init_from} always had the prefix {prefix!r}, so this run takes it as data.prefix.")
        config, corpora = opened(prefix=prefix)
    if is_list or config.data.columns:
        return config, corpora
    if columns := corpora.train.columns_in_direction_of(base_columns.get(config.data.prefix, "")):
        log.info(f"{config.train.init_from} was trained the other way round, so this run takes data.columns={columns}.")
        config, corpora = opened(columns=columns)
    return config, corpora


def _missing_prefix(config: Config, corpora: Corpora, of_base: Prefixes, chosen: Collection[str]) -> str:
    """The base's one prefix, if a corpus lacks it unasked. If the base has several, such a corpus is refused."""
    if not (of_base.usual or of_base.must_be_chosen) or "data.prefix" in chosen:
        return ""
    for entry, member in zip(config.data.train_entries, corpora.mixture, strict=True):
        if entry.prefix is None and not _has_written_prefix(member.corpus, of_base):
            if of_base.must_be_chosen:
                raise InputError(
                    f"{config.train.init_from} was trained with one of the prefixes {of_base.listed} before every "
                    f"source, and {entry.corpus} has none: choose one with --config.data.prefix=TEXT"
                )
            return of_base.usual
    return ""


def _has_written_prefix(corpus: Corpus, prefixes: Prefixes) -> bool:
    first = next((example.texts[0] for example in corpus.read() if example.texts[0]), "")
    _, text = prefixes.split(first)
    return text != first


def trained_prefixes(corpora: Corpora, base: SavedModel | None) -> dict[str, list[str]]:
    """`SavedModel.prefixes` after a run. The base's are still known."""
    of_base = base.prefixes if base else {}
    trained: dict[str, list[str]] = {}
    for member in corpora.mixture:
        if member.prefix or not (of_base and _has_written_prefix(member.corpus, Prefixes(trained=of_base))):
            trained.setdefault(member.prefix, []).append(member.corpus.columns)
    for prefix, columns in of_base.items():
        trained.setdefault(prefix, []).extend(columns)
    trained = {prefix: list(dict.fromkeys(filter(None, columns))) for prefix, columns in trained.items()}
    says_no_more_than_columns = trained.keys() == {""} and len(trained[""]) <= 1
    return {} if says_no_more_than_columns else trained
