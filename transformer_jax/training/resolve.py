"""The settings that a job runs with: the user's choices, over those of a stored run or of `train.init_from`."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from transformer_jax import files
from transformer_jax.config.draft import ConfigDraft, Values, flatten
from transformer_jax.config.recipes import read_draft
from transformer_jax.config.relevance import refuse_ignored
from transformer_jax.config.schema import DEFAULTS, SETTING_TYPES, SHAPE, Config
from transformer_jax.errors import InputError
from transformer_jax.layers.layer_config import EXECUTION_FIELDS
from transformer_jax.models import ModelConfig
from transformer_jax.storage import native
from transformer_jax.storage.model_io import load_model, split_step
from transformer_jax.storage.native import Description, RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.saved import SavedModel

log = logging.getLogger(__name__)

_EXECUTION = tuple(f"model.{name}" for name in EXECUTION_FIELDS)
_READING = ("data.columns", "data.header", "data.encoding")
_FIXED_TRAIN_FIELDS = ("batch_tokens", "seed", "init_from", "label_smoothing", "rdrop", "mask_rate")

# What makes a run this run, besides its text. A resume may change every other setting.
FIXED = (
    *(key for key in SETTING_TYPES if key.startswith(("model.", "optimizer.")) and key not in _EXECUTION),
    *(f"train.{name}" for name in _FIXED_TRAIN_FIELDS),
    "data.max_length",
)
# How one machine computes the run. These are for the next machine's command to say.
MACHINE = (*_EXECUTION, "train.accumulate", *(key for key in SETTING_TYPES if key.startswith(("mesh.", "kernels."))))


def resolve_config(name: str, overrides: Values, command: str) -> Config:
    """The config of a new job under `command`, such as "plan". With `train.init_from`, its model is that one."""
    return for_new_run(read_draft(name, overrides), command)[0]


def for_new_run(
    draft: ConfigDraft, command: str = "train", restarted: RunRecord | None = None
) -> tuple[Config, SavedModel | None]:
    """The config, and the model of `train.init_from`, which keeps every setting of its own that the user leaves.

    What the user chose for a `restarted` run still counts.
    """
    init_from = draft.section("train").init_from
    base = load_model(locate_base(init_from, restarted)) if init_from else None
    if base:
        _check_shape(draft, base.config, init_from)
        # Whether to split sentences depends on the text that it is trained on now.
        decode = dataclasses.replace(base.decode, split_sentences=None)
        earlier = {key: restarted.settings[key] for key in restarted.chosen if key not in SHAPE} if restarted else {}
        draft = draft.without(SHAPE).inheriting(_model_values(base.config) | flatten(decode, "decode.") | earlier)
    config = draft.config()
    refuse_ignored(draft, config, command)
    return config, base


def locate_base(init_from: str, record: RunRecord | None) -> str:
    """The MODEL where a run found it, which a relative name may not say from this directory."""
    if record and record.settings["train.init_from"] == init_from:
        place = record.absolute_names.get("train.init_from")
        if place and files.absolute(split_step(place)[0]).exists():
            return place
    return init_from


def for_resumed_run(draft: ConfigDraft, stored: Description, run: RunFolder) -> Config:
    """The stored settings, with the user's changes to those that may change. A change to another is refused."""
    assert stored.run
    settings = _stored_settings(stored, run)
    _check_same_run(draft, stored, settings, run)
    inherited = settings | _model_values(stored.model) | flatten(stored.decode, "decode.")
    if draft.config_given:
        # A whole command says anew what the user said of the text. The fingerprint then shows any difference.
        unsaid = [key for key in _READING if key in stored.run.chosen]
        unsaid += ["data.train"] if "data.train" in stored.run.chosen and draft.values["data.train"] else []
        inherited = {key: value for key, value in inherited.items() if key not in (*MACHINE, *unsaid)}
    config = draft.without(FIXED).inheriting(inherited).config()
    if stored.run.is_complete:  # or else its first command, whatever that held, must still resume it
        refuse_ignored(draft, config, accepted=settings)
    return config


def _check_same_run(draft: ConfigDraft, stored: Description, settings: Values, run: RunFolder) -> None:
    assert stored.run
    as_built = _model_values(stored.model)  # the tokenizer's real size, or the shape of `train.init_from`
    if settings["train.init_from"]:
        draft = draft.inheriting({k: v for k, v in as_built.items() if k in SHAPE or k not in stored.run.chosen})
    asked = draft.values
    different = [key for key in FIXED if asked[key] not in (settings[key], as_built.get(key, settings[key]))]
    compared = _compared(draft, stored.run)

    for key in different:
        if key in compared:
            raise different_run(run, f"{key} was {settings[key]!r} and is now {asked[key]!r}")
    held_out = _share(settings.get("data.val"))
    if "data.val" in compared and _share(asked["data.val"]) != held_out:
        raise different_run(run, f"data.val held out {held_out or 'none'} of its training text, which cannot change")
    if different and draft.config_given:
        log.info(f"{run.name} keeps its own {', '.join(f'{key}={settings[key]}' for key in different)}.")
    elif different and not stored.run.is_complete and "train.steps" not in draft.chosen:
        raise not_stored(run)  # rather than take the default recipe's length


def _compared(draft: ConfigDraft, record: RunRecord) -> Collection[str]:
    """The settings in which the user, and not a change to a recipe or a default, would be making a difference."""
    if not draft.config_given:
        return draft.chosen
    if draft.recipe and draft.recipe != record.recipe:
        return SETTING_TYPES
    return {*draft.chosen, *record.chosen}


def for_restart(draft: ConfigDraft, stored: Description, run: RunFolder) -> ConfigDraft:
    """A run that stopped before its first report has nothing to lose, so any of its settings may still change."""
    assert stored.run
    if not stored.run.is_complete:
        raise not_stored(run)
    return dataclasses.replace(draft.inheriting(_stored_settings(stored, run)), recipe=stored.run.recipe)


def _stored_settings(stored: Description, run: RunFolder) -> dict[str, Any]:
    """A run that is older than a fixed setting has behaved as the setting's default does."""
    assert stored.run
    settings = {key: DEFAULTS[key] for key in FIXED} | _model_values(stored.model) | stored.run.settings
    with native.reading(run.path / native.DESCRIPTION):
        if unknown := [key for key in settings if key not in SETTING_TYPES]:
            raise ValueError(f"there is no setting {unknown[0]}")
    return settings


def different_run(run: RunFolder, difference: str) -> InputError:
    return InputError(
        f"{run.name} holds a different run: {difference}. "
        f"Choose another --workdir, or resume that run with `train --workdir {run.name}`."
    )


def not_stored(run: RunFolder) -> InputError:
    return InputError(
        f"{run.name} is of an older format, which did not store the corpus's name or the run's length. To resume it, "
        "give what it began with: its --config, --config.data.train=CORPUS, and any data.val and train.steps."
    )


def _share(val: str | float | None) -> float | None:
    return val if isinstance(val, float) else None


def _model_values(model: ModelConfig) -> dict[str, Any]:
    return {key: value for key, value in flatten(model, "model.").items() if key not in _EXECUTION}


def _check_shape(draft: ConfigDraft, model: ModelConfig, init_from: str) -> None:
    """A config file may describe the model that it fine-tunes, but not another."""
    own = _model_values(model)
    for key, value in draft.chosen.items():
        if key in SHAPE and value != own[key] and (key, value) != ("model.vocab_size", _asked_vocab_size(init_from)):
            raise InputError(
                f"{key}={value} cannot be set: the model's shape comes from train.init_from, where it is {own[key]}"
            )


def _asked_vocab_size(model_name: str) -> int | None:
    """The `model.vocab_size` that a run was given. A small corpus leaves its model with less."""
    folder = RunFolder(split_step(model_name)[0]).path
    run = native.read_description(folder).run if (folder / native.DESCRIPTION).exists() else None
    return run.settings.get("model.vocab_size") if run else None
