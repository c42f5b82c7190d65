"""The settings of a resumed run: its stored ones, with the user's changes to those that may change."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from transformer_jax.config.draft import ConfigDraft, Values, flatten
from transformer_jax.config.relevance import refuse_ignored
from transformer_jax.config.schema import DEFAULTS, SETTING_TYPES, SHAPE, Config, section_keys
from transformer_jax.errors import DifferentRunError, InputError
from transformer_jax.field_types import in_one_form
from transformer_jax.storage import native
from transformer_jax.storage.native import Description, RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.saved import reading
from transformer_jax.storage.upgrade import FORMER_RECIPES
from transformer_jax.training.classifier import with_classifier_head
from transformer_jax.training.resolve import EXECUTION, model_settings

log = logging.getLogger(__name__)

# What makes a run this run, besides its text and its parts. A resume may change every other setting.
FIXED = (
    *(key for key in section_keys("model") if key not in EXECUTION),
    *section_keys("optimizer"),
    "train.batch_tokens",
    "train.seed",
    "train.embedding_init",
    "train.init_from",
    "train.branch_from",
    "train.lora_rank",
    "train.lora_alpha",
    "train.lora_targets",
    "train.label_smoothing",
    "train.rdrop",
    "train.mask_rate",
    "data.max_length",
    "data.prefix",
    "data.tokenizer",
    "data.symbols",
    "data.segmentations",
    "data.source_language",
    "data.target_language",
)
# How one machine computes the run.
MACHINE = (*EXECUTION, "train.accumulate", *section_keys("mesh"), *section_keys("kernels"))
# How the training text is read.
READING = ("data.columns", "data.label", "data.header", "data.encoding")


def for_resume(draft: ConfigDraft, stored: Description, run: RunFolder) -> Config:
    """The config that a run goes on with. A change to a FIXED setting is refused."""
    assert stored.run
    settings = _read_settings(stored, run)
    if stored.run.legacy:
        draft = _with_former_recipe(draft, settings)
    _refuse_another_run(with_classifier_head(draft), stored, settings, run)
    inherited = settings | model_settings(stored.model) | flatten(stored.decode, "decode.")
    if draft.config_given:
        restated = _restated_by_a_config(draft, stored.run)
        inherited = {key: value for key, value in inherited.items() if key not in restated}
    if settings.get("model.dtype", "auto") == "auto":  # its recipe may name another dtype by now
        inherited["model.dtype"] = "auto"
    config = draft.without(FIXED).inheriting(inherited).config()
    if stored.run.is_complete:  # or else its first command, whatever that held, must still resume it
        refuse_ignored(draft, config, accepted=settings)
    return config


def for_restart(draft: ConfigDraft, stored: Description, run: RunFolder) -> ConfigDraft:
    """The draft for a run that stopped before its first report. It has nothing to lose, so any setting may change."""
    assert stored.run
    if not stored.run.is_complete:
        raise not_stored(run)
    return dataclasses.replace(draft.inheriting(_read_settings(stored, run)), recipe=stored.run.recipe)


def _read_settings(stored: Description, run: RunFolder) -> dict[str, Any]:
    """All of a run's stored settings. One that is newer than the run has behaved as its default does."""
    assert stored.run
    settings = {key: DEFAULTS[key] for key in FIXED} | model_settings(stored.model) | stored.run.settings
    with reading(run.path / native.DESCRIPTION):
        if unknown := [key for key in settings if key not in SETTING_TYPES]:
            raise ValueError(f"there is no setting {unknown[0]}")
    return {key: in_one_form(SETTING_TYPES[key], value) for key, value in settings.items()}


def _with_former_recipe(draft: ConfigDraft, settings: Values) -> ConfigDraft:
    """The draft with the values that its recipe had under formats 1 and 2, but for those that the run contradicts."""
    former = FORMER_RECIPES.get(draft.recipe, {})
    return draft.inheriting({key: value for key, value in former.items() if settings.get(key, value) == value})


def _restated_by_a_config(draft: ConfigDraft, record: RunRecord) -> set[str]:
    """The settings that a command with a config does not inherit from the run.

    It says anew how this machine computes, and what the user said of the text, whose fingerprint shows any difference.
    """
    restated = {*MACHINE, *(key for key in READING if key in record.chosen)}
    if "data.train" in record.chosen and draft.values["data.train"]:
        restated.add("data.train")
    return restated


def _refuse_another_run(draft: ConfigDraft, stored: Description, settings: Values, run: RunFolder) -> None:
    record = stored.run
    assert record
    as_built = model_settings(stored.model)  # with the tokenizer's real size, or the shape of `train.init_from`
    if settings["train.init_from"]:
        from_base = {key: value for key, value in as_built.items() if key in SHAPE or key not in record.chosen}
        draft = draft.inheriting(from_base)
    asked = draft.values
    as_run = {**settings, **as_built}
    different = [key for key in FIXED if asked[key] != settings[key] and asked[key] != as_run[key]]

    compared = _users_settings(draft, record)
    for key in different:
        if key in compared:
            raise different_run(run, f"{key} was {settings[key]!r} and is now {asked[key]!r}")
    held_out = _held_out_share(settings)
    if "data.val" in compared and _held_out_share(asked) != held_out:
        raise different_run(run, f"data.val held out {held_out or 'none'} of its training text, which cannot change")

    # What differs now comes from a recipe or a default.
    if different and draft.config_given:
        kept = ", ".join(f"{key}={settings[key]}" for key in different)
        log.info(f"{run.name} keeps its own {kept}.")
    elif different and not record.is_complete and "train.steps" not in draft.chosen:
        raise not_stored(run)  # rather than take the default recipe's length


def _users_settings(draft: ConfigDraft, record: RunRecord) -> Collection[str]:
    """The settings in which a difference is the user's doing, and not that of a change to a recipe or a default."""
    if not draft.config_given:
        return draft.chosen
    if draft.recipe and draft.recipe != record.recipe:
        return SETTING_TYPES
    return {*draft.chosen, *record.chosen}


def _held_out_share(settings: Values) -> float | None:
    val = settings.get("data.val")
    return val if isinstance(val, float) else None


def different_run(run: RunFolder, difference: str) -> DifferentRunError:
    advice = f"Choose another --workdir, or resume that run with `train --workdir {run.name}`."
    return DifferentRunError(run.name, difference, advice)


def not_stored(run: RunFolder) -> InputError:
    return InputError(
        f"{run.name} is of an older format, which did not store the corpus's name or the run's length. To resume it, "
        "give what it began with: its --config, --config.data.train=CORPUS, and any data.val and train.steps."
    )
