"""Validation: the task's scores, and a translator's BLEU and chrF, shared out over the hosts."""

import dataclasses
import itertools

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.schema import Config, DecodeConfig
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import memory_advice
from transformer_jax.inference.model import Model
from transformer_jax.models import ModuleFactory
from transformer_jax.parallel import hosts, sharding
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import Task
from transformer_jax.weights import lora
from transformer_jax.weights.padding import unpadded
from transformer_jax.weights.placement import computed

MOST_GATHERED_BYTES = 2**30  # of split parameters, on each host. The paper's big model has 0.8 GiB

# Stored identities list these `decode` settings by position, so this must not change.
POSITIONAL_SETTINGS = ("beams", "alpha", "extra_length", "lookahead", "split_sentences")


def search_identity(decode: DecodeConfig) -> list[str]:
    """What tells one search from another. A newer setting counts only away from its default, as older runs lack it."""
    identity = [str(getattr(decode, name)) for name in POSITIONAL_SETTINGS]
    for field in dataclasses.fields(decode):
        value = getattr(decode, field.name)
        if field.name not in POSITIONAL_SETTINGS and value != field.default:
            identity.append(f"{field.name}={value}")
    return identity


class Validator:
    """A validation set, ready to score parameters on."""

    def __init__(
        self, corpus: Corpus, config: Config, task: Task, module: ModuleFactory, cache: TokenCache, prefix: str = ""
    ) -> None:
        """`prefix` is the one that the corpus's sources have."""
        if isinstance(config.data.val, float):  # a share of the training text: it may be large, and have unusable pairs
            corpus = task.usable_held_out(corpus, config.max_length)
            self._data = task.held_out_data(corpus, config.max_length, cache)
        else:
            self._data = task.evaluation_data(corpus, config.max_length)
        self._task = task
        self._decode = config.decode
        # No attention kernel has had a trial at validation's shapes.
        self._model_config = dataclasses.replace(config.model, attention="xla")
        self._module = module
        self._has_lora = bool(config.train.lora_rank)

        translated = list(itertools.islice(corpus.read(), config.train.bleu_sentences)) if task.translates else []
        self._prefix = prefix
        self._sources = [example.texts[0] for example in translated]
        self._references = [example.texts[1] for example in translated]
        self._scorer = task.output_scorer(self._references, config.train.bleu_tokenizer) if translated else None

        search = search_identity(config.decode) if translated else []
        # Scores can be compared only where this is the same.
        self.identity = "/".join(map(str, (corpus.fingerprint, len(translated), *search)))
        # The score that picks the best checkpoint.
        self.metric = f"val_{task.best_metric(bool(translated))}"

    @property
    def tokens(self) -> int:
        """The size of the set, without padding."""
        return round(len(self._data) * self._data.row_length * self._data.fill)

    def scores(self, params: PyTree, mesh: Mesh, batch_slots: int) -> dict[str, float]:
        """The scores, the same on every host. No batch has more than `batch_slots` slots, if the mesh allows."""
        shards = sharding.row_shards(mesh)
        rows = max(1, batch_slots // self._data.row_length // shards) * shards
        module = self._module(self._model_config)
        scores = self._task.validation_scores(module, params, self._data, rows, mesh)
        if self._scorer:
            with memory_advice("train.bleu_sentences=0 skips the translations of validation."):
                scores |= self._translation_scores(params, mesh)
        return {f"val_{name}": score for name, score in scores.items()}

    def _translation_scores(self, params: PyTree, mesh: Mesh) -> dict[str, float]:
        """BLEU and chrF, from the sum of the n-gram counts of each host's share of the sentences.

        Each host translates its share alone, which is fastest, if the model is small or is whole on each already.
        Otherwise all translate together, on the mesh.
        """
        assert self._scorer
        share = slice(jax.process_index(), None, jax.process_count())
        if sum(x.nbytes for x in jax.tree.leaves(params) if not x.is_fully_replicated) <= MOST_GATHERED_BYTES:
            on_host = jax.tree.map(lambda x: multihost_utils.process_allgather(x, tiled=True), params)
            model = self._model(lora.as_plain_arrays(unpadded(on_host)))
            translations = hosts.on_all(lambda: model.translate(self._sources[share], warn=False))
        else:
            plain = computed(lora.as_plain_arrays, mesh, params) if self._has_lora else params
            translations = self._model(plain, mesh).translate(self._sources, warn=False)[share]
        statistics = self._scorer.statistics(translations, self._references[share])
        scores = self._scorer.scores(hosts.total(statistics))
        return {"bleu": scores["bleu"], "chrf": scores["chrf"], "sentences": len(self._sources)}

    def _model(self, params: PyTree, mesh: Mesh | None = None) -> Model:
        """The sources have their prefix already. A model that knows it puts it before each of their sentences."""
        saved = SavedModel(self._model_config, params, self._task.tokenizer, self._decode, prefixes={self._prefix: []})
        return Model(saved, mesh, module=self._module)
