"""Validation loss, BLEU and chrF, shared out over the hosts."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.dataset import Dataset, evaluation_dataset
from transformer_jax.errors import memory_advice
from transformer_jax.inference.model import Model
from transformer_jax.inference.score import likelihood
from transformer_jax.parallel import hosts, sharding
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks.bleu import Scorer
from transformer_jax.tokenizers.base import Tokenizer

FRAME_TOKENS = 2  # at most a start and an end


@dataclasses.dataclass(frozen=True)
class Validator:
    """A validation set, ready to score parameters on."""

    identity: str  # scores can be compared only where this is the same
    dataset: Dataset
    pairs: Sequence[Sequence[str]]  # the sources that are translated, each with its reference
    scorer: Scorer | None

    @classmethod
    def of(cls, corpus: Corpus, config: Config, tokenizer: Tokenizer) -> "Validator":
        if not isinstance(config.data.val, str):
            corpus = _as_in_training(corpus, config, tokenizer)
        dataset = evaluation_dataset(corpus, config.model, tokenizer, config.max_length)
        count = config.train.bleu_sentences if config.model.kind == "encoder-decoder" else 0
        pairs = [example.texts for example in itertools.islice(corpus.read(), count)]
        scorer = Scorer([reference for _, reference in pairs], config.train.bleu_tokenizer) if pairs else None
        search = dataclasses.astuple(config.decode) if pairs else ()
        return cls("/".join(map(str, (corpus.fingerprint, len(pairs), *search))), dataset, pairs, scorer)

    @property
    def metric(self) -> str:
        """The score that picks the best checkpoint. A translator's loss can rise while its translations improve."""
        return "val_chrf" if self.pairs else "val_loss"

    def scores(self, params: PyTree, config: Config, mesh: Mesh, batch_tokens: int) -> dict[str, float]:
        """The same on every host. No batch has more than `batch_tokens` slots, if the mesh allows."""
        # No kernel has had a trial at these shapes.
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, attention="xla"))
        shards = sharding.row_shards(mesh)
        rows = max(1, batch_tokens // self.dataset.packing.width // shards) * shards
        found = likelihood({"params": params}, dataclasses.replace(self.dataset, model=config.model), rows, mesh)
        scores = {"val_loss": found.loss, "val_tokens": found.tokens}
        if config.model.kind == "decoder":
            scores["val_bits_per_byte"] = found.bits_per_byte
        if self.pairs:
            with memory_advice("Validation BLEU needs the whole model on one device: train.bleu_sentences=0 skips it."):
                scores |= self._translation_scores(params, config)
        return scores

    def _translation_scores(self, params: PyTree, config: Config) -> dict[str, float]:
        """Each host translates its share, and the scores come from the sum of their n-gram counts."""
        assert self.scorer
        params = jax.tree.map(lambda x: multihost_utils.process_allgather(x, tiled=True), params)
        model = Model(SavedModel(config.model, params, self.dataset.tokenizer, config.decode))
        own = self.pairs[jax.process_index() :: jax.process_count()]
        translations = model.translate([source for source, _ in own], warn=False)
        statistics = self.scorer.statistics(translations, [reference for _, reference in own])
        found = self.scorer.scores(hosts.total(statistics))
        return {"val_bleu": found["bleu"], "val_chrf": found["chrf"], "val_sentences": len(self.pairs)}


def _as_in_training(held_out: Corpus, config: Config, tokenizer: Tokenizer) -> Corpus:
    """Without the empty and overlong pairs, which training drops and a validation file may not have."""

    def is_usable(example: Example) -> bool:
        if len(example.texts) == 1:
            return True
        first, second = example.texts
        if not (first.strip() and second.strip()):
            return False
        translates = config.model.kind == "encoder-decoder"
        [first_ids] = tokenizer.encode([tokenizer.clean_source(first) if translates else first])
        lengths = len(first_ids), len(tokenizer.encode_targets([second])[0])
        return (max(lengths) if translates else sum(lengths)) + FRAME_TOKENS <= config.max_length

    examples = list(filter(is_usable, held_out.read()))
    return dataclasses.replace(held_out, read=lambda: iter(examples))
