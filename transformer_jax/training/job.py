"""Everything that is checked and made ready before the first step."""

import collections
import dataclasses
import logging
import math
from typing import Any

from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax import sharding
from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus, is_aligned, open_corpus
from transformer_jax.data.dataset import Dataset, evaluation_dataset, training_dataset
from transformer_jax.data.store import train_tokenizer
from transformer_jax.data.stream import ROW_MULTIPLE, batch_rows
from transformer_jax.errors import InputError
from transformer_jax.layers.config import EXECUTION_FIELDS, TRAINING_FIELDS
from transformer_jax.models import ModelConfig
from transformer_jax.storage.folders import load_model
from transformer_jax.storage.native import Description
from transformer_jax.storage.run import RunFolder

log = logging.getLogger(__name__)

FIXED_TRAIN_FIELDS = ("batch_tokens", "seed", "init_from", "label_smoothing", "rdrop", "mask_rate")


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config  # with the model as it is built: the tokenizer's size, or the shape of `train.init_from`
    dataset: Dataset
    validation: tuple[Corpus, Dataset] | None
    rows: int
    steps: int
    initial_params: PyTree | None


def prepare(config: Config, run: RunFolder, may_begin: bool = True) -> Job:
    """Finds the run in its folder, or begins it there."""
    started = bool(run.steps())
    base = load_model(config.train.init_from) if config.train.init_from and not started else None
    kind = base.config.kind if base else run.kind() if started and config.train.init_from else config.model.kind
    corpus, val_corpus = open_corpora(config, kind)
    settings = _fixed_settings(config, corpus)
    if resumed := run.resume(settings):
        description, tokenizer = resumed
        model = description.model
    elif not may_begin:
        raise InputError(f"the first host's run is not in {run.name}: all need the same folder, text and settings")
    else:
        if val_corpus:
            collections.deque(val_corpus.read(), maxlen=0)  # a broken one is refused before the long work
        tokenizer = base.tokenizer if base else train_tokenizer(corpus, config.model.vocab_size, kind)
        model = base.config if base else dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size)
    config = with_model(config, model)
    model = config.model
    if not resumed:
        run.begin(Description(model, config.decode, config.data.columns), tokenizer, settings)

    validation = None
    if val_corpus:
        validation = val_corpus, evaluation_dataset(val_corpus, model, tokenizer, config.max_length)
    dataset = training_dataset(corpus, model, tokenizer, config.max_length, run.tokens)
    rows = batch_rows(config.train.batch_tokens, dataset.packing.width)
    steps = config.train.steps or math.ceil(config.train.epochs * len(dataset) / rows)
    _describe(dataset, config.max_length)
    return Job(config, dataset, validation, rows, steps, base and base.params)


def with_model(config: Config, model: ModelConfig) -> Config:
    """`config` for a model of another shape. Its own dropout and way of computing stay."""
    kept = {name: getattr(config.model, name) for name in TRAINING_FIELDS}
    return dataclasses.replace(config, model=dataclasses.replace(model, **kept))


def open_corpora(config: Config, kind: str) -> tuple[Corpus, Corpus | None]:
    data = config.data
    if not data.train:
        raise InputError("this config has no corpus of its own: give one with --config.data.train=CORPUS")
    val = open_corpus(data.val, kind, "" if is_aligned(data.val) else data.columns) if data.val else None
    return open_corpus(data.train, kind, data.columns), val


def _fixed_settings(config: Config, corpus: Corpus) -> dict[str, Any]:
    """What makes a run this run. The mesh, the logging, the validation set and the number of steps may change."""
    sections = dataclasses.asdict(config)
    return {
        "data.train": corpus.fingerprint,
        "data.max_length": config.data.max_length,
        **{f"model.{key}": value for key, value in sections["model"].items() if key not in EXECUTION_FIELDS},
        **{f"optimizer.{key}": value for key, value in sections["optimizer"].items()},
        **{f"train.{key}": sections["train"][key] for key in FIXED_TRAIN_FIELDS},
    }


def _describe(dataset: Dataset, max_length: int) -> None:
    summary, lengths = dataset.store.summary, dataset.store.lengths
    unit = "pairs" if summary.paired else "document(s)"
    log.info(
        f"Data: {len(lengths):,} {unit}, {lengths[:, 1].sum():,} target tokens, "
        f"{dataset.tokenizer.vocab_size:,} pieces; rows of {dataset.packing.width} are {dataset.fill:.1%} full."
    )
    if summary.empty or summary.too_long:
        log.warning(f"Dropped {summary.empty:,} empty and {summary.too_long:,} too long (over {max_length} tokens).")


def check_fit(config: Config, mesh: Mesh, rows: int, widths: tuple[int, int], resuming: bool = False) -> None:
    """Refuses a mesh that does not divide the work, and names a setting that would."""
    model, accumulate, shape = config.model, config.train.accumulate, mesh.shape
    if (whole := math.gcd(model.heads, model.ff_width)) % shape["tensor"]:
        raise InputError(
            f"mesh.tensor={shape['tensor']} must divide the {model.heads} heads and the feed-forward width of "
            f"{model.ff_width}. Try mesh.tensor={math.gcd(whole, shape['tensor'])}."
        )
    if (whole := math.gcd(*widths)) % shape["context"]:
        raise InputError(
            f"mesh.context={shape['context']} must divide rows of {' and '.join(str(w) for w in widths if w)} tokens. "
            f"Try mesh.context={math.gcd(whole, shape['context'])}."
        )
    shards = sharding.row_shards(mesh)
    if rows % (shards * accumulate):
        unit = math.lcm(shards * accumulate, ROW_MULTIPLE)
        fix = f"train.batch_tokens={max(1, round(rows / unit)) * unit * widths[0]}"
        if resuming:  # the batch is part of the run
            fix = f"train.accumulate=1 with {math.gcd(rows, shards)} such shard(s), and other devices on mesh.tensor"
        raise InputError(
            f"train.batch_tokens={config.train.batch_tokens} makes {rows} rows of {widths[0]}, which do not divide "
            f"over {shards} data and fsdp shard(s) x train.accumulate={accumulate}. Try {fix}."
        )
