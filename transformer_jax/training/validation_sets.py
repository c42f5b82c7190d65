"""All of a run's validation sets, and the mean of their scores that picks its best checkpoint."""

import logging

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.schema import Config
from transformer_jax.data.overlap import find_overlaps
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.models import ModuleFactory
from transformer_jax.tasks import task_class
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.training.corpora import Corpora, NamedCorpus
from transformer_jax.training.parts import training_task
from transformer_jax.training.validation import Validator

log = logging.getLogger(__name__)

COUNTS = ("val_tokens", "val_sentences")  # are added up, where scores are averaged


class ValidationSets:
    """One or more validation sets. A named one reports scores such as `val_loss/NAME`, and `val_loss` is their mean."""

    def __init__(
        self, sets: list[NamedCorpus], config: Config, tokenizer: Tokenizer, module: ModuleFactory, cache: TokenCache
    ) -> None:
        self._validators: dict[str, Validator] = {}
        self._weights: dict[str, float] = {}  # of the sets that count in the mean
        for member in sets:
            task = training_task(config, tokenizer, member.corpus)
            validator = Validator(member.corpus, config, task, module, cache, member.prefix)
            self._validators[member.name] = validator
            if member.weight != 0:
                self._weights[member.name] = member.weight or validator.tokens

        counted = [self._validators[name] for name in self._weights]
        # The score that picks the best checkpoint.
        self.metric = counted[0].metric
        # Its values can be compared only where this is the same.
        self.identity = counted[0].identity
        if len(counted) > 1:
            terms = zip(self._weights.values(), counted, strict=True)
            self.identity = " + ".join(f"{weight} x {validator.identity}" for weight, validator in terms)

    def scores(self, params: PyTree, mesh: Mesh, batch_slots: int) -> dict[str, float]:
        """The scores, the same on every host. No batch has more than `batch_slots` slots, if the mesh allows."""
        by_set = {name: validator.scores(params, mesh, batch_slots) for name, validator in self._validators.items()}
        scores = self._mean([by_set[name] for name in self._weights])
        for name, own in by_set.items():
            if name:
                scores |= {f"{key}/{name}": score for key, score in own.items()}
        return scores

    def _mean(self, counted: list[dict[str, float]]) -> dict[str, float]:
        if len(counted) == 1:
            return dict(counted[0])
        weights = list(self._weights.values())
        mean = {}
        for key in counted[0]:
            values = [scores[key] for scores in counted]
            mean[key] = sum(values) if key in COUNTS else float(np.average(values, weights=weights))
        return mean


def report_overlaps(config: Config, corpora: Corpora) -> None:
    """Warns of each validation set that has lines in the training text."""
    training = {member.as_read.fingerprint: member.as_read for member in corpora.mixture}  # one for both directions
    # A hash of its first text holds an example out, so only another corpus with the pair turned round can have it.
    may_have_turned_pairs = len(training) > 1 and task_class(config.model).translates
    validation_sets = corpora.validation_sets
    if not validation_sets or (isinstance(config.data.val, float) and not may_have_turned_pairs):
        return
    overlaps, is_complete = find_overlaps(
        [member.as_read.read() for member in validation_sets], [corpus.read() for corpus in training.values()]
    )
    searched = "the training text" if is_complete else "the start of the training text (the rest was not searched)"
    for member, overlap in zip(validation_sets, overlaps, strict=True):
        if overlap.found:
            log.warning(
                f"{overlap.found:,} of the {overlap.lines:,} validation lines of {member.corpus.name} are also in "
                f"{searched}, which flatters their scores. The first is in {overlap.first}."
            )
