"""Making a run's finished model from its checkpoints: the best in validation, the last, or a mean."""

import logging
import math

import jax
import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.storage import checkpoints, native
from transformer_jax.storage.native import Finish
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.validations import Validations
from transformer_jax.training.curves import draw_curves
from transformer_jax.training.job import Job
from transformer_jax.training.reporting import VALIDATION_LABELS
from transformer_jax.training.selection import steps_to_average, steps_to_keep

log = logging.getLogger(__name__)


def finish_run(job: Job, run: RunFolder, last_step: int) -> None:
    """Makes the folder's model from its checkpoints up to `last_step`, and says which it is."""
    settings = job.config.train
    saved = [step for step in run.steps() if step <= last_step]
    validations = run.read_validations(last_step)
    best = validations.best(among=saved)
    if settings.average == 1 and best:
        steps = [best]
        origin = f"step {best}, the best in validation ({_score(validations, best)})"
    else:
        steps = [step for step in steps_to_average(settings, last_step) if step in saved]
        origin = f"step {last_step}"
        if len(steps) > 1:
            origin = f"the mean of {len(steps)} checkpoints, steps {steps[0]} to {last_step}"

    draw_curves(run, _training_loss_title(job), last_step)
    run.finish(Finish(last_step, settings.average, steps))
    checkpoints.delete_except(run.checkpoints, {*steps, *steps_to_keep(settings, run.steps(), validations)})

    if best and validations.best(among=[0, best]) == 0:
        log.warning(
            f"Fine-tuning did not help: step 0, which is {settings.init_from} itself, has {_score(validations, 0)}, "
            f"and the best trained step has {_score(validations, best)}."
        )
    _warn_if_worse_than_chance(job, run, last_step)
    log.info(f"The model is in {run.name}: {origin}.")


def revise_finished(job: Job, run: RunFolder, finish: Finish) -> None:
    """Applies what can change with no step left to take: `decode` settings, `train.average` and a new best."""
    stored = native.read_description(run.path)
    has_new_decode = job.description.decode != stored.decode
    has_moved_base = job.description.lora != stored.lora
    has_new_model = _needs_another_model(job, run, finish)
    if has_new_model:
        finish_run(job, run, finish.step)
    if has_new_decode:
        log.info(f"{run.name} now has the new decode settings.")
    if has_new_model or has_new_decode or has_moved_base:
        run.update(job.description)
    stopped_early = finish.step < job.steps and job.config.train.patience
    limit = "train.patience" if stopped_early else "train.steps"
    log.warning(f"{run.name} has already trained for {finish.step:,} steps. Raise {limit} to go on.")


def check_average(job: Job, run: RunFolder, present_step: int, last_step: int) -> None:
    """Refuses a `train.average` that the user has just given and for which the run will not have the checkpoints."""
    settings = job.config.train
    saved = run.steps()
    available = [step for step in steps_to_average(settings, last_step) if step in saved or step > present_step]
    if "train.average" in job.changed and len(available) < settings.average:
        raise InputError(
            f"train.average={settings.average} needs as many checkpoints, and at step {last_step:,} this run has "
            f"{len(available)} that are train.checkpoint_every={settings.checkpoint_every} steps apart"
        )


def _needs_another_model(job: Job, run: RunFolder, finish: Finish) -> bool:
    settings = job.config.train
    saved = [step for step in run.steps() if step <= finish.step]
    if "train.average" in job.chosen and settings.average != finish.average:
        return _has_another_mean(job, run, finish, saved)
    best = run.read_validations(finish.step).best(among=saved)
    takes_the_best = settings.average == finish.average == 1
    return takes_the_best and best is not None and finish.checkpoints != [best]


def _has_another_mean(job: Job, run: RunFolder, finish: Finish, saved: list[int]) -> bool:
    """Whether the user's `train.average` can be met, and gives another model than the folder's."""
    settings = job.config.train
    check_average(job, run, finish.step, finish.step)
    steps = [step for step in steps_to_average(settings, finish.step) if step in saved]
    if len(steps) < settings.average:
        log.info(f"{run.name} keeps its model: it has {len(steps)} of the {settings.average} checkpoints to average.")
        return False
    if finish.average is not None:
        return True
    # An older format does not say what its model is the mean of.
    weights = native.open_weights(run.path, job.description)
    return not jax.tree.all(jax.tree.map(np.array_equal, weights, run.average_params(steps)))


def _score(validations: Validations, step: int) -> str:
    return VALIDATION_LABELS[validations.metric].format(validations.scores[step])


def _training_loss_title(job: Job) -> str:
    settings = job.config.train
    terms = {"label smoothing": settings.label_smoothing, "R-Drop": settings.rdrop}
    used = [name for name, weight in terms.items() if weight]
    if job.parts.loss is not None or not used:
        return "training loss"
    return f"training loss, with {' and '.join(used)}"


def _warn_if_worse_than_chance(job: Job, run: RunFolder, last_step: int) -> None:
    """Guessing evenly has the loss log(vocabulary size), with or without label smoothing."""
    if (
        not job.config.model.predicts_tokens
    ):  # a good classifier may be so sure of its few mistakes that its loss is high
        return
    chance = math.log(job.config.model.vocab_size)
    final: dict[str, float] = {}
    for record in run.read_metrics(last_step):
        if record["step"] == last_step:
            final |= record
    if "val_loss" in final:
        name, loss = "validation", final["val_loss"]
    elif "loss" in final and job.parts.loss is None and job.description.module is None:  # others may add any term
        name, loss = "training", final["loss"]
    else:
        return
    if not loss <= chance:
        log.warning(
            f"The run ended worse than chance: its {name} loss is {loss:.3f}, and guessing gives {chance:.3f}. "
            "Check the learning rate, the number of steps and the corpus."
        )
