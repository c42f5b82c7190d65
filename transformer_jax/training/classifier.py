"""How a run comes to train a classifier: `data.label` asks for the head, and the corpus gives its labels."""

import dataclasses
import logging

import jax
import numpy as np
from jaxtyping import PyTree

from transformer_jax.config.draft import ConfigDraft
from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.labels import count_labels, find_label, in_order, listed
from transformer_jax.errors import InputError
from transformer_jax.models import ModuleFactory, initial_params
from transformer_jax.storage.saved import SavedModel

log = logging.getLogger(__name__)

MOST_LABELS = 2**16  # the token store holds a label in a token's place
FEW_LABELS = 20  # so few are taken as labels even if most occur once


def with_classifier_head(draft: ConfigDraft) -> ConfigDraft:
    """The draft with the head that `data.label` asks for. Another kind than an encoder is left to be refused."""
    if not (draft.values["data.label"] and draft.values["model.kind"] == "encoder"):
        return draft
    return draft.inheriting({"model.head": "classifier", "model.problem_type": "single_label"})


def with_labels(config: Config, corpus: Corpus, base: SavedModel | None) -> Config:
    """A classifier's config with its labels: those that the user gave, or the base's if the corpus has the same."""
    model = config.model
    if model.head != "classifier":
        return config
    if model.problem_type != "single_label":
        raise InputError(
            f"model.problem_type={model.problem_type} cannot be trained: a text must have one label. To train such a "
            "classifier from this model, name the column of labels with --config.data.label=COLUMN"
        )
    if model.labels and not base:
        return config
    if model.labels and len(model.labels) == 1 and not config.data.label:
        return config  # a model that gives one score is not made a classifier unasked, and its task refuses it

    labels = _labels_in(corpus)
    if model.labels:
        places = [find_label(label, model.labels) for label in labels]
        if set(places) == set(range(len(model.labels))):
            return config
    return dataclasses.replace(config, model=dataclasses.replace(model, labels=labels))


def _labels_in(corpus: Corpus) -> tuple[str, ...]:
    counts = count_labels(example.label for example in corpus.read())
    labels = in_order(counts)
    if len(labels) < 2:
        raise InputError(f"{corpus.name}: a classifier needs two labels or more, and training has {listed(labels)}")
    are_mostly_unique = len(labels) > FEW_LABELS and 2 * len(labels) > counts.total()
    if are_mostly_unique or len(labels) > MOST_LABELS:
        raise InputError(
            f"{corpus.name}: its {counts.total():,} rows have {len(labels):,} different labels, which is too many to "
            f"learn: {listed(labels)}. Name the column of classes with data.label"
        )
    log.info(f"Labels: {listed(labels, counts)}.")
    return labels


def starting_params(base: SavedModel, config: Config, module: ModuleFactory) -> PyTree:
    """The base's parameters, with a new head if it has none for these labels. What it does know of them is kept."""
    labels = config.model.labels
    if config.model.head != "classifier" or labels == base.config.labels:
        return base.params
    assert labels

    @jax.jit
    def new_head() -> PyTree:
        return initial_params(config.model, jax.random.key(config.train.seed), module).get("head")

    head = jax.tree.map(np.array, new_head())
    if head is None:
        raise InputError("a module must keep its classifier under 'head' to be fine-tuned for other labels")
    if base.config.labels and "classes" in head:
        old_head = base.params["head"]
        head["pooler"] = old_head["pooler"]
        # A reranker's one score is named LABEL_0, but it is no class: it is high where a corpus would say 1.
        known = base.config.labels if len(base.config.labels) > 1 else ()
        for index, label in enumerate(labels):
            if (old_index := find_label(label, known)) is not None:
                head["classes"][index] = old_head["classes"][old_index]
                head["bias"][index] = old_head["bias"][old_index]
    return {**base.params, "head": head}
