"""Opening a run: a new one is begun in its folder, and a stored one is checked against the command and resumed."""

import dataclasses
import json
import logging
from typing import Any

from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.draft import ConfigDraft, flatten, with_values
from transformer_jax.config.schema import Config, MeshConfig
from transformer_jax.errors import InputError
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage import adapters, modules, native
from transformer_jax.storage.model_io import open_model, read_base
from transformer_jax.storage.native import Description, LoraRecord, RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import task_class
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.direction import trained_direction, with_own_languages
from transformer_jax.training import caching, fit, resolve, small_corpora, stored_settings, vocabulary
from transformer_jax.training.changed_files import refuse_changed_files
from transformer_jax.training.classifier import starting_params, with_labels
from transformer_jax.training.corpora import Corpora, open_corpora, with_sentence_splitting
from transformer_jax.training.lora import LoraSetup
from transformer_jax.training.part_checks import check_same_parts, record_parts
from transformer_jax.training.parts import Parts
from transformer_jax.training.prefixes import open_like_base, trained_prefixes

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OpenRun:
    """What beginning and resuming both give."""

    config: Config
    description: Description
    mesh: Mesh
    corpora: Corpora
    tokenizer: Tokenizer
    initial_params: PyTree | None  # those of `train.init_from`, if training starts from them or LoRA needs them


def begin_run(draft: ConfigDraft, run: RunFolder, parts: Parts, stored: Description | None, may_begin: bool) -> OpenRun:
    """Begins a new run. It takes the place of a `stored` one, which never trained.

    With no config given, that one is restarted with its own settings. A host that may not begin a run expects to find
    the same one begun by the first host.
    """
    restarted = None
    if stored and not draft.config_given:
        restarted = stored.run
        check_same_parts(parts, Config(model=stored.model), stored, run.name)
        draft = stored_settings.for_restart(draft, stored, run)
    config, base = resolve.for_new_run(draft, restarted=restarted, module=parts.module)
    config, mesh = _with_mesh(config, draft)
    config, corpora = open_like_base(config, base, restarted, draft.chosen)
    if share := small_corpora.share_to_hold_out(config, corpora, draft.chosen):
        config = with_values(config, {"data.val": share})
        config, corpora = open_like_base(config, base, restarted, draft.chosen)
    if not base or base.decode.split_sentences is not None:  # T5's is None: each call's prefix decides
        config = with_sentence_splitting(config, corpora.sample)

    record = _new_record(draft, config, corpora, restarted, base)
    is_begun = bool(stored and stored.run and _identity(stored.run) == _identity(record))
    if not (is_begun or may_begin):
        raise InputError(f"the first host's run is not in {run.name}: all need the same folder, text and settings")
    config = with_labels(config, corpora.train, base)
    if base:
        tokenizer = base.tokenizer.for_new_run()
        vocabulary.check_symbols(config, tokenizer, config.train.init_from)
    else:
        if stored and is_begun and not native.altered_tokenizer_files(run.path, stored):
            tokenizer = native.read_tokenizer(run.path, stored)
        else:
            tokenizer = vocabulary.new_tokenizer(config, corpora, record.chosen, caching.shared_cache(config, record))
        config = vocabulary.with_vocabulary(config, tokenizer, record.chosen)
    if task_class(config.model).translates:
        vocabulary.check_prefixes(config, tokenizer)
        tokenizer = _in_direction_of_run(tokenizer, config)

    description = Description(
        model=config.model,
        decode=config.decode,
        columns=corpora.train.columns,
        prefixes=trained_prefixes(corpora, base),
        tokenizer=native.tokenizer_digests(tokenizer),
        module=modules.record_module(parts.module, config.model),
        run=dataclasses.replace(record, parts=record_parts(parts, config), lora=_lora_record(config, parts, base)),
    )
    if may_begin:
        run.begin(description, tokenizer)
    initial_params = starting_params(base, config, parts.module) if base else None
    return OpenRun(config, description, mesh, corpora, tokenizer, initial_params)


def resume_run(draft: ConfigDraft, run: RunFolder, parts: Parts, stored: Description) -> OpenRun:
    """Opens a run that has trained, if the settings, the text and the parts are still its own. Nothing is written."""
    record = stored.run
    assert record
    moved_to = None
    if record.lora:  # its base is recognised by its weights, so it may have a new name
        first_name = record.settings["train.init_from"]
        if draft.chosen.get("train.init_from", first_name) != first_name:
            moved_to = draft.chosen["train.init_from"]
        draft = draft.without(["train.init_from"]).inheriting({"train.init_from": first_name})
    config = stored_settings.for_resume(draft, stored, run)
    check_same_parts(parts, config, stored, run.name)
    config, mesh = _with_mesh(config, draft)
    corpora = _same_corpora(config, draft, run, record)
    if stored.decode.split_sentences is not None:
        config = with_sentence_splitting(config, corpora.sample)
    tokenizer = native.read_tokenizer(run.path, stored)

    initial_params = None
    has_weights = run.steps() or run.weights.exists()
    if record.lora:
        advice = "Say where it is with --config.train.init_from=MODEL."
        base, base_record = read_base(record.lora.base, moved_to, (run.name,), advice)
        initial_params = starting_params(base, config, parts.module)
        record = dataclasses.replace(record, lora=dataclasses.replace(record.lora, base=base_record))
    elif config.train.init_from and not has_weights:  # it was killed before its first checkpoint
        base = open_model(resolve.locate_base(config.train.init_from, record), module=parts.module)
        initial_params = starting_params(base, config, parts.module)

    absolute_names = corpora.absolute_names | caching.absolute_names(config, record, draft.chosen)
    changeable = {key: value for key, value in flatten(config).items() if key not in stored_settings.FIXED}
    record = dataclasses.replace(
        record,
        settings=record.settings | changeable,
        absolute_names=record.absolute_names | absolute_names,
        layouts=record.layouts | corpora.layouts,
    )
    module = modules.record_module(parts.module, config.model)  # which may have a new name
    description = dataclasses.replace(stored, decode=config.decode, module=module, run=record)
    return OpenRun(config, description, mesh, corpora, tokenizer, initial_params)


def _in_direction_of_run(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = with_own_languages(tokenizer, config.data.source_language, config.data.target_language)
    direction = trained_direction(tokenizer)
    if direction.target:
        if len({entry.reverse for entry in config.data.train_entries}) > 1:
            raise InputError(
                f"data.train has corpora with and without reverse, but this model's language codes give a run one "
                f"direction: every target would be marked as {direction.target}"
            )
        log.info(f"This run learns to translate {direction.source or 'its sources'} into {direction.target}.")
    return tokenizer


def _new_record(
    draft: ConfigDraft, config: Config, corpora: Corpora, restarted: RunRecord | None, base: SavedModel | None
) -> RunRecord:
    chosen = set(draft.chosen)
    if restarted:
        chosen.update(restarted.chosen)
    absolute_names = corpora.absolute_names | caching.absolute_names(config, restarted, draft.chosen)
    if base:
        absolute_names["train.init_from"] = base.place  # a download's has its commit
    return RunRecord(
        flatten(config), draft.recipe, sorted(chosen), corpora.train.fingerprint, absolute_names, corpora.layouts
    )


def _lora_record(config: Config, parts: Parts, base: SavedModel | None) -> LoraRecord | None:
    if not (config.train.lora_rank and base):
        return None
    setup = LoraSetup(config, parts.module)
    return LoraRecord(adapters.record_base(config.train.init_from, base), setup.scale, setup.trainable_paths())


def _identity(record: RunRecord) -> tuple[Any, ...]:
    """What two runs have in common if they can share a tokenizer."""
    fixed = [record.settings.get(key) for key in stored_settings.FIXED]
    has_exact_size = "model.vocab_size" in record.chosen
    as_stored = json.loads(json.dumps(fixed))  # where a tuple is a list
    return record.fingerprint, record.legacy, has_exact_size, as_stored


def _same_corpora(config: Config, draft: ConfigDraft, run: RunFolder, record: RunRecord) -> Corpora:
    """The run's corpora. An older format did not name its training text, which may still be the recipe's own."""
    is_named = record.is_complete or "data.train" in draft.chosen
    try:
        corpora = open_corpora(config, record, draft.chosen)
    except InputError:
        if is_named or (draft.config_given and config.data.train):
            raise
        raise stored_settings.not_stored(run) from None
    if corpora.train.fingerprint == record.fingerprint:
        return corpora
    if is_named:
        refuse_changed_files(corpora, record, run)
        is_list = not isinstance(config.data.train, str) or not isinstance(record.settings.get("data.train", ""), str)
        others = "text, columns, weights, prefixes or directions" if is_list else "text or columns"
        raise stored_settings.different_run(run, f"data.train has other {others}")
    raise stored_settings.not_stored(run)


def _with_mesh(config: Config, draft: ConfigDraft) -> tuple[Config, Mesh]:
    """The config and its mesh. Stored axes give way to the defaults where they do not fit this machine's devices."""
    try:
        mesh = make_mesh(**dataclasses.asdict(config.mesh))
    except InputError:
        if draft.config_given:
            raise
        chosen_axes = {key.removeprefix("mesh."): size for key, size in draft.chosen.items() if key.startswith("mesh.")}
        axes = MeshConfig(**({"data": 1} if -1 in chosen_axes.values() else {}) | chosen_axes)
        mesh = make_mesh(**dataclasses.asdict(axes))
        if chosen_axes:  # the run stores what the user sets
            config = dataclasses.replace(config, mesh=axes)
    fit.check_model_divides(config, mesh)
    return config, mesh
