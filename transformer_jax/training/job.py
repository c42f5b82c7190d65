"""Everything that is checked and made ready before the first step."""

import collections
import dataclasses
import logging
import math
from typing import Any, NamedTuple

from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.config.draft import ConfigDraft, flatten
from transformer_jax.config.schema import Config, MeshConfig
from transformer_jax.data.dataset import Dataset, training_dataset
from transformer_jax.data.store import train_tokenizer
from transformer_jax.data.stream import batch_rows
from transformer_jax.errors import InputError
from transformer_jax.field_types import MAX_INT
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage import native
from transformer_jax.storage.model_io import load_model
from transformer_jax.storage.native import Description, RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.training import resolve
from transformer_jax.training.corpora import Corpora, columns_of_base, open_corpora, with_sentence_splitting
from transformer_jax.training.validation import Validator

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config  # with the model as it is built: the tokenizer's size, or the shape of `train.init_from`
    chosen: frozenset[str]  # the settings that the user gave
    changed: frozenset[str]  # those of them that are known to be new to the run
    description: Description  # for the run folder, once every check has passed
    mesh: Mesh
    dataset: Dataset
    validator: Validator | None
    rows: int
    steps: int
    initial_params: PyTree | None


class _OpenRun(NamedTuple):
    config: Config
    description: Description
    mesh: Mesh
    corpora: Corpora
    tokenizer: Tokenizer
    initial_params: PyTree | None


def prepare(draft: ConfigDraft, run: RunFolder, may_begin: bool = True) -> Job:
    """Finds the run in its folder, or begins it there."""
    stored = run.description()
    chosen = draft.chosen
    if stored and stored.run and run.has_trained():
        opened = _resume(draft, run, stored)
        changed = [key for key, value in chosen.items() if stored.run.settings.get(key, value) != value]
    else:
        opened = _begin(draft, run, stored, may_begin)
        changed = list(chosen)
    config, description, mesh, corpora, tokenizer, initial_params = opened

    validator = Validator.of(corpora.val, config, tokenizer) if corpora.val else None
    dataset = training_dataset(corpora.train, config.model, tokenizer, config.max_length, run.tokens)
    rows = batch_rows(config.train.batch_tokens, dataset.packing.width)
    steps = config.train.steps or math.ceil(config.train.epochs * len(dataset) / rows)
    if steps > MAX_INT:
        raise InputError(f"train.epochs={config.train.epochs:g} makes more than the limit of {MAX_INT:,} steps")
    _describe(dataset, config.max_length)
    return Job(
        config,
        frozenset(chosen),
        frozenset(changed),
        description,
        mesh,
        dataset,
        validator,
        rows,
        steps,
        initial_params,
    )


def _begin(draft: ConfigDraft, run: RunFolder, stored: Description | None, may_begin: bool) -> _OpenRun:
    """A new run. It takes the place of a `stored` one, which never trained."""
    before = stored.run if stored else None
    if stored and not draft.config_given:
        draft = resolve.for_restart(draft, stored, run)
    restarted = None if draft.config_given else before
    config, base = resolve.for_new_run(draft, restarted=restarted)
    mesh = _make_mesh(config, draft)
    corpora = open_corpora(config, restarted, draft.chosen)
    if (
        base
        and not config.data.columns
        and (columns := columns_of_base(corpora.train, config.model.kind, base.columns))
    ):
        log.info(f"{config.train.init_from} was trained the other way round, so this run takes data.columns={columns}.")
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, columns=columns))
        corpora = open_corpora(config, restarted, draft.chosen)
    if not base or base.decode.split_sentences is not None:  # T5's is None: each call's prefix decides
        config = with_sentence_splitting(config, corpora.train)
    chosen = sorted({*draft.chosen, *(restarted.chosen if restarted else ())})
    places = dict(corpora.absolute_names)
    if base and not config.train.init_from.startswith("hf:"):
        places["train.init_from"] = str(files.absolute(resolve.locate_base(config.train.init_from, restarted)))
    record = RunRecord(flatten(config), draft.recipe, chosen, corpora.train.fingerprint, places)

    is_begun = before is not None and _identity(before) == _identity(record)
    if not (is_begun or may_begin):
        raise InputError(f"the first host's run is not in {run.name}: all need the same folder, text and settings")
    if base:
        tokenizer = base.tokenizer.for_new_run()
    elif stored and is_begun and not native.altered_tokenizer_files(run.path, stored):
        tokenizer = native.read_tokenizer(run.path, stored)
    else:
        if corpora.val:
            collections.deque(corpora.val.read(), maxlen=0)  # a broken one is refused before the long work
        tokenizer = train_tokenizer(corpora.train, config.model.vocab_size, config.model.kind)
    if not base:
        config = _with_vocabulary(config, tokenizer)

    digests = native.tokenizer_digests(tokenizer)
    description = Description(config.model, config.decode, corpora.train.columns, digests, record)
    if may_begin:
        run.begin(description, tokenizer)
    return _OpenRun(config, description, mesh, corpora, tokenizer, base.params if base else None)


def _resume(draft: ConfigDraft, run: RunFolder, stored: Description) -> _OpenRun:
    record = stored.run
    assert record
    config = resolve.for_resumed_run(draft, stored, run)
    mesh = _make_mesh(config, draft)
    corpora = _same_corpora(config, draft, run, record)
    if stored.decode.split_sentences is not None:
        config = with_sentence_splitting(config, corpora.train)
    tokenizer = native.read_tokenizer(run.path, stored)

    places = record.absolute_names | corpora.absolute_names
    changeable = {key: value for key, value in flatten(config).items() if key not in resolve.FIXED}
    record = dataclasses.replace(record, settings=record.settings | changeable, absolute_names=places)
    description = dataclasses.replace(stored, decode=config.decode, run=record)
    starts_again = config.train.init_from and not (run.steps() or run.weights.exists())
    initial_params = load_model(resolve.locate_base(config.train.init_from, record)).params if starts_again else None
    return _OpenRun(config, description, mesh, corpora, tokenizer, initial_params)


def _same_corpora(config: Config, draft: ConfigDraft, run: RunFolder, record: RunRecord) -> Corpora:
    """Where neither the run nor the user names the training text, it may still be the recipe's own."""
    is_named = record.is_complete or "data.train" in draft.chosen
    try:
        corpora = open_corpora(config, record, draft.chosen)
    except InputError:
        if is_named or (draft.config_given and config.data.train):
            raise
        raise resolve.not_stored(run) from None
    if corpora.train.fingerprint == record.fingerprint:
        return corpora
    raise resolve.different_run(run, "data.train has other text or columns") if is_named else resolve.not_stored(run)


def _identity(record: RunRecord) -> tuple[Any, ...]:
    return record.fingerprint, record.legacy, [record.settings.get(key) for key in resolve.FIXED]


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    try:
        return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size))
    except ValueError as error:  # a start token beyond the pieces that the corpus supports
        raise InputError(f"model.{error}") from None


def _make_mesh(config: Config, draft: ConfigDraft) -> Mesh:
    """A stored mesh gives way to the default where this machine has other devices."""
    try:
        return make_mesh(**dataclasses.asdict(config.mesh))
    except InputError:
        if draft.config_given or any(key.startswith("mesh.") for key in draft.chosen):
            raise
        return make_mesh(**dataclasses.asdict(MeshConfig()))


def _describe(dataset: Dataset, max_length: int) -> None:
    summary, lengths = dataset.store.summary, dataset.store.lengths
    unit = "pairs" if summary.paired else "document(s)"
    log.info(
        f"Data: {len(lengths):,} {unit}, {lengths[:, 1].sum():,} target tokens, "
        f"{dataset.tokenizer.vocab_size:,} pieces; rows of {dataset.packing.width} are {dataset.fill:.1%} full."
    )
    if summary.empty or summary.too_long:
        log.warning(f"Dropped {summary.empty:,} empty and {summary.too_long:,} too long (over {max_length} tokens).")
