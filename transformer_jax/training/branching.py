"""Opening a branch: a new run that goes on from a checkpoint of another, its parent, which `train.branch_from` names.

A branch is opened as its parent would be resumed, with a few more settings free to change. `branch_state.py` then
gives it its own copy of the checkpoint, and from there on it is a run like any other.
"""

import dataclasses

from transformer_jax.config.draft import ConfigDraft
from transformer_jax.config.schema import Config, section_keys
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import DifferentRunError, InputError
from transformer_jax.storage import native
from transformer_jax.storage.model_io import split_step
from transformer_jax.storage.native import Description, RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.opening import OpenRun, resume_run
from transformer_jax.training.part_checks import record_parts
from transformer_jax.training.parts import Parts
from transformer_jax.training.stored_settings import FIXED

SETTING = "train.branch_from"
# What a branch may change and a resume may not. Another `optimizer.name` would keep another state.
CHANGEABLE = (SETTING, "train.seed", *(key for key in section_keys("optimizer") if key != "optimizer.name"))


def branch_run(
    draft: ConfigDraft, run: RunFolder, parts: Parts, stored: Description | None, may_begin: bool
) -> tuple[OpenRun, list[str]]:
    """Begins a branch, in place of a `stored` run that never trained. It also returns the settings that it changes."""
    name = draft.section("train").branch_from
    parent, step = _find_parent(name)
    of_parent = native.read_description(parent.path)
    assert of_parent.run
    branched = dataclasses.replace(of_parent, run=_branched_record(of_parent, draft, parts, parent, step))
    try:
        opened = resume_run(on_top_of(of_parent.run, draft), parent, parts, branched)
    except DifferentRunError as error:
        raise InputError(
            f"{SETTING}={name}: a branch cannot differ from its parent in this: {error.difference}. "
            "To start from the weights alone, use train.init_from."
        ) from None

    description = dataclasses.replace(opened.description, tokenizer=native.tokenizer_digests(opened.tokenizer))
    if may_begin:
        run.begin(description, opened.tokenizer)
        if not opened.config.data.cache:
            TokenCache(run.tokens).take_from(TokenCache(parent.tokens))
    elif not (stored and stored.run and is_branch(stored.run)):
        raise InputError(f"the first host's run is not in {run.name}: all need the same folder, text and settings")
    return dataclasses.replace(opened, description=description), of_parent.run.changed_by(draft.chosen)


def is_branch(record: RunRecord) -> bool:
    return bool(record.settings.get(SETTING))


def on_top_of(record: RunRecord, draft: ConfigDraft) -> ConfigDraft:
    """A draft that names a parent says only what differs from it, so the rest is stored and need not be restated.

    Another recipe is still compared with the stored settings, and an older format takes its length from the config.
    """
    if not draft.values[SETTING]:
        return draft
    if record.legacy:  # it names no recipe, so a recipe that differs may still be its own
        draft = draft.inheriting({key: value for key, value in record.settings.items() if key in FIXED})
    is_another_recipe = draft.recipe not in ("", record.recipe)
    if record.is_complete and not is_another_recipe:
        return dataclasses.replace(draft, config_given=False)
    return draft


def _find_parent(name: str) -> tuple[RunFolder, int]:
    folder_name, step = split_step(name)
    parent = RunFolder(folder_name)
    if not ((parent.path / native.DESCRIPTION).exists() and native.read_description(parent.path).run):
        raise InputError(
            f"{SETTING}={name}: {folder_name} is not a run folder. Any other model can be given as train.init_from."
        )
    saved = parent.steps()
    if step is None or step not in saved:
        raise InputError(
            f"{SETTING}={name} must be RUN@STEP, with a step that has a checkpoint: "
            f"{folder_name} has {', '.join(map(str, saved)) or 'none'}"
        )
    return parent, step


def _branched_record(
    of_parent: Description, draft: ConfigDraft, parts: Parts, parent: RunFolder, step: int
) -> RunRecord:
    """The parent's record, with the changes that only a branch may make."""
    record = of_parent.run
    assert record
    changes = {key: value for key, value in draft.chosen.items() if key in CHANGEABLE}
    reorderings = record.reorderings
    seed_before = record.settings["train.seed"]
    if changes.get("train.seed", seed_before) != seed_before:
        reorderings = [*reorderings, native.Reordering(step, seed_before)]
    own_parts = record.parts
    if own_parts.optimizer and parts.optimizer is not None:  # its state is compared when the checkpoint is read
        optimizer = record_parts(parts, Config(model=of_parent.model)).optimizer
        own_parts = dataclasses.replace(own_parts, optimizer=optimizer)
    return dataclasses.replace(
        record,
        settings=record.settings | {"train.profile": ""} | changes,  # the parent has its trace
        chosen=sorted({*record.chosen, *draft.chosen}),
        absolute_names=record.absolute_names | {SETTING: f"{parent.path}@{step}"},
        finish=None,
        parts=own_parts,
        reorderings=reorderings,
    )
