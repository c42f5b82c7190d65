"""A job is one process's work on a run. This file has all that is checked and made ready before its first step."""

import dataclasses
import functools

from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.draft import ConfigDraft, Values
from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batches, batch_rows
from transformer_jax.errors import InputError
from transformer_jax.field_types import MAX_INT
from transformer_jax.parallel import hosts
from transformer_jax.storage.native import Description
from transformer_jax.storage.run import RunFolder
from transformer_jax.tasks import Task
from transformer_jax.training import branch_order, branching, caching, fit, mixing, small_corpora
from transformer_jax.training.lora import FrozenBase, LoraSetup, with_cpu_microbatches
from transformer_jax.training.opening import OpenRun, begin_run, resume_run
from transformer_jax.training.part_checks import refuse_replaced_settings
from transformer_jax.training.parts import Parts
from transformer_jax.training.step import TrainState, merge
from transformer_jax.training.validation_sets import ValidationSets, report_overlaps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What to train, on which data and devices, and for how long."""

    config: Config  # with the model as it is built: the tokenizer's size, or the shape of `train.init_from`
    chosen: Values  # the settings that the user gave
    changed: frozenset[str]  # those of them that are known to be new to the run
    parts: Parts
    description: Description  # for the run folder, once every check has passed
    mesh: Mesh
    task: Task
    data: mixing.TrainingData
    batches: Batches
    validator: ValidationSets | None
    steps: int
    initial_params: PyTree | None  # those of `train.init_from`
    lora_base: FrozenBase | None  # which holds them instead, under LoRA

    @property
    def rows(self) -> int:
        """The number of rows in a batch."""
        return self.batches.rows

    @property
    def tokens_per_step(self) -> float:
        """The mean number of target tokens in a batch, without padding."""
        return self.rows * self.data.row_length * self.data.fill

    @property
    def has_standard_step(self) -> bool:
        """Whether the config alone says what a step computes: our model and loss, and no `trainable=`."""
        assert self.description.run
        parts = self.description.run.parts
        return self.description.module is None and parts.loss is None and not parts.frozen

    def stored_params(self, state: TrainState) -> PyTree:
        """The parameters that a checkpoint holds: all but LoRA's base."""
        return state.trainable if self.lora_base else state.params

    def module_params(self, stored: PyTree, state: TrainState) -> PyTree:
        """The parameters that the module takes, for the `stored_params` of this state or an earlier one."""
        return self.lora_base.setup.for_module(merge(stored, state.frozen)) if self.lora_base else stored

    def validates_at(self, step: int) -> bool:
        if self.validator is None:
            return False
        if step == 0:  # only fine-tuning starts from a trained model
            return bool(self.config.train.init_from)
        return step == self.steps or step % self.config.train.eval_every == 0


def open_run(draft: ConfigDraft, run: RunFolder, parts: Parts, may_begin: bool = True) -> tuple[OpenRun, list[str]]:
    """Finds the run in its folder, or begins it there. Only the first host `may_begin`.

    The second result is the chosen settings that are new to the run.
    """
    refuse_replaced_settings(draft.chosen, parts)
    stored = run.description()
    names_parent = bool(draft.values[branching.SETTING])
    if stored and stored.run:
        restarts_branch = branching.is_branch(stored.run) and not (names_parent or draft.config_given)
        if restarts_branch or run.has_trained():
            opened = resume_run(branching.on_top_of(stored.run, draft), run, parts, stored)
            return opened, stored.run.changed_by(draft.chosen)
    if names_parent:
        return branching.branch_run(draft, run, parts, stored, may_begin)
    return begin_run(draft, run, parts, stored, may_begin), list(draft.chosen)


def prepare(draft: ConfigDraft, run: RunFolder, parts: Parts, opened: OpenRun, changed: list[str]) -> Job:
    """The job of an open run. All hosts call this at once, and share the work on its corpora."""
    config = fit.with_scan_where_needed(opened.config, opened.mesh, fit.device_bytes())  # validation needs it too
    assert opened.description.run
    validator = None
    with caching.token_cache(config, opened.description.run, run) as cache:
        if validation_sets := opened.corpora.validation_sets:
            validator = ValidationSets(validation_sets, config, opened.tokenizer, parts.module, cache)
        task, data = mixing.prepare_data(config, opened.corpora, opened.tokenizer, cache)
    if hosts.is_leader() and ("data.val" in changed or not run.has_trained()):
        report_overlaps(config, opened.corpora)
    rows = batch_rows(config.train.batch_tokens, data.row_length)
    chosen = {*draft.chosen, *opened.description.run.chosen}
    config, steps = small_corpora.run_length(config, len(data), rows, chosen)
    if steps > MAX_INT:
        raise InputError(f"train.epochs={config.train.epochs:g} makes more than the limit of {MAX_INT:,} steps")
    mixing.describe_shares(opened.corpora, data, steps * rows)
    shuffled = functools.partial(mixing.training_batches, data, rows)
    batches = branch_order.in_order_of_run(shuffled, config.train.seed, opened.description.run.reorderings)
    lora_base = None
    if config.train.lora_rank:
        if "train.accumulate" not in chosen:
            config = with_cpu_microbatches(config, opened.mesh, rows, data.row_length)
        lora_base = FrozenBase(LoraSetup(config, parts.module), opened.initial_params)
    return Job(
        config=config,
        chosen=draft.chosen,
        changed=frozenset(changed),
        parts=parts,
        description=opened.description,
        mesh=opened.mesh,
        task=task,
        data=data,
        batches=batches,
        validator=validator,
        steps=steps,
        initial_params=None if lora_base else opened.initial_params,
        lora_base=lora_base,
    )
