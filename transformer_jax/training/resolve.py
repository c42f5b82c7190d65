"""The settings of a new run: the user's choices, over those of `train.init_from`, over the recipe's."""

import dataclasses
from typing import Any

from transformer_jax import files
from transformer_jax.config.draft import ConfigDraft, Values, flatten
from transformer_jax.config.recipes import read_draft
from transformer_jax.config.relevance import refuse_ignored
from transformer_jax.config.schema import SHAPE, Config
from transformer_jax.errors import InputError
from transformer_jax.layers.layer_config import EXECUTION_FIELDS
from transformer_jax.models import ModelConfig, ModuleFactory, build
from transformer_jax.storage import native
from transformer_jax.storage.model_io import open_model, split_step
from transformer_jax.storage.native import RunRecord
from transformer_jax.storage.saved import SavedModel
from transformer_jax.training.classifier import with_classifier_head

EXECUTION = tuple(f"model.{name}" for name in EXECUTION_FIELDS)  # how a machine computes a model, not what it is
USUAL_WIDTH = 384  # of the narrowest pretrained models that people fine-tune, such as MiniLM
MOST_RATE_FACTOR = 10


def resolve_config(name: str, overrides: Values, command: str) -> Config:
    """The config of a new job under `command`, such as "plan". With `train.init_from`, its model is that one."""
    config, _ = for_new_run(read_draft(name, overrides), command)
    return config


def for_new_run(
    draft: ConfigDraft, command: str = "train", restarted: RunRecord | None = None, module: ModuleFactory = build
) -> tuple[Config, SavedModel | None]:
    """A new run's config, and its base: the model that `train.init_from` names, if any.

    What the user chose for a `restarted` run still counts.
    """
    base = None
    if init_from := draft.section("train").init_from:
        base = open_model(locate_base(init_from, restarted), module=module)
        _refuse_another_shape(draft, base.config, init_from)
        draft = draft.without(SHAPE).inheriting(_settings_of_base(base))
        # A restarted run's stored rate has been scaled already.
        if draft.recipe == "finetune" and not draft.values["train.lora_rank"] and not restarted:
            draft = draft.inheriting({"optimizer.learning_rate": _fine_tuning_rate(draft, base.config)})
        if restarted:
            draft = draft.inheriting({key: restarted.settings[key] for key in restarted.chosen if key not in SHAPE})
    elif command == "train" and draft.recipe == "finetune" and not restarted and draft.chosen.keys().isdisjoint(SHAPE):
        raise InputError("the finetune recipe needs a trained model: name one with --config.train.init_from=MODEL")
    draft = with_classifier_head(draft)
    config = draft.config()
    refuse_ignored(draft, config, command)
    if config.train.lora_rank and command == "train" and not base:
        raise InputError("train.lora_rank needs a trained model to adapt: set train.init_from")
    return config, base


def locate_base(init_from: str, record: RunRecord | None) -> str:
    """Where a run found its base, which a relative name may no longer say, nor a branch on the Hub."""
    if record and record.settings["train.init_from"] == init_from:
        place = record.absolute_names.get("train.init_from")
        if place and (place.startswith("hf:") or files.absolute(split_step(place)[0]).exists()):
            return place
    return init_from


def model_settings(model: ModelConfig) -> dict[str, Any]:
    """The `model.*` settings that say what a model is, by full name."""
    return {key: value for key, value in flatten(model, "model.").items() if key not in EXECUTION}


def _settings_of_base(base: SavedModel) -> dict[str, Any]:
    decode = dataclasses.replace(base.decode, split_sentences=None)  # that depends on the text it is trained on now
    return model_settings(base.config) | flatten(decode, "decode.")


def _fine_tuning_rate(draft: ConfigDraft, base: ModelConfig) -> float:
    """The recipe's rate suits the usual pretrained models. A narrow one would hardly move at it."""
    factor = max(1, USUAL_WIDTH / base.width)
    return draft.defaults["optimizer.learning_rate"] * min(factor, MOST_RATE_FACTOR)


def _refuse_another_shape(draft: ConfigDraft, base: ModelConfig, init_from: str) -> None:
    """A config file may describe the model that it fine-tunes, but not another."""
    of_base = model_settings(base)
    for key, value in draft.chosen.items():
        if key not in SHAPE or value == of_base[key]:
            continue
        if key == "model.vocab_size" and value == _requested_vocab_size(init_from):
            continue
        raise InputError(
            f"{key}={value} cannot be set: the model's shape comes from train.init_from, where it is {of_base[key]}"
        )


def _requested_vocab_size(model_name: str) -> int | None:
    """The `model.vocab_size` that a run was given. A small corpus leaves its model with less."""
    folder = files.absolute(split_step(model_name)[0])
    if not (folder / native.DESCRIPTION).exists():
        return None
    run = native.read_description(folder).run
    return run.settings.get("model.vocab_size") if run else None
