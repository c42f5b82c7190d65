"""Which checkpoints a run keeps, when it has waited long enough, and which become its model."""

import logging
import math
from collections.abc import Sequence

import jax
import numpy as np

from transformer_jax.config.schema import TrainConfig
from transformer_jax.errors import InputError
from transformer_jax.storage import checkpoints, native
from transformer_jax.storage.native import Finish
from transformer_jax.storage.run import RunFolder, averaged_steps
from transformer_jax.storage.validations import Validations
from transformer_jax.training.curves import draw_curves
from transformer_jax.training.job import Job
from transformer_jax.training.reporting import VALIDATION_LABELS

log = logging.getLogger(__name__)


def is_out_of_patience(settings: TrainConfig, validations: Validations) -> bool:
    return settings.patience is not None and validations.since_improvement >= settings.patience


def steps_to_average(settings: TrainConfig, last: int) -> list[int]:
    return averaged_steps(last, settings.average, settings.checkpoint_every)


def steps_to_keep(settings: TrainConfig, saved: Sequence[int], validations: Validations) -> list[int]:
    """Of the `saved` steps: the latest, the best, and those to average if the run ends now or later."""
    wanted = {
        *saved[-settings.keep_checkpoints :],
        validations.best(among=saved),
        *steps_to_average(settings, saved[-1]),
    }
    return [step for step in saved if step in wanted]


def check_average(job: Job, run: RunFolder, done: int, last: int) -> None:
    """Refuses a `train.average` that the user has just given and for which the run will not have the checkpoints."""
    settings, saved = job.config.train, run.steps()
    count = sum(step > done or step in saved for step in steps_to_average(settings, last))
    if "train.average" in job.changed and count < settings.average:
        raise InputError(
            f"train.average={settings.average} needs as many checkpoints, and at step {last:,} this run has {count} "
            f"that are train.checkpoint_every={settings.checkpoint_every} steps apart"
        )


def revise_finished(job: Job, run: RunFolder, finish: Finish) -> None:
    """With no step left to take, new `decode` settings, another `train.average` and a new best still apply."""
    settings = job.config.train
    has_new_decode = job.description.decode != native.read_description(run.path).decode
    has_new_model = _needs_another_model(job, run, finish)
    if has_new_model:
        finish_run(job, run, finish.step)
    if has_new_decode:
        log.info(f"{run.name} now has the new decode settings.")
    if has_new_model or has_new_decode:
        run.update(job.description)
    raised = "train.patience" if finish.step < job.steps and settings.patience else "train.steps"
    log.info(f"{run.name} has already trained for {finish.step:,} steps. Raise {raised} to go on.")


def _needs_another_model(job: Job, run: RunFolder, finish: Finish) -> bool:
    settings = job.config.train
    saved = [step for step in run.steps() if step <= finish.step]
    if "train.average" not in job.chosen or settings.average == finish.average:
        best = run.read_validations(finish.step).best(among=saved)
        return settings.average == finish.average == 1 and best is not None and [best] != finish.checkpoints
    check_average(job, run, finish.step, finish.step)
    steps = [step for step in steps_to_average(settings, finish.step) if step in saved]
    if len(steps) < settings.average:
        log.info(f"{run.name} keeps its model: it has {len(steps)} of the {settings.average} checkpoints to average.")
        return False
    if finish.average is not None:
        return True
    # An older format does not say what its model is the mean of.
    model = native.read_weights(run.path, job.config.model)
    return not jax.tree.all(jax.tree.map(np.array_equal, model, run.average_params(steps)))


def finish_run(job: Job, run: RunFolder, last: int) -> None:
    """Makes the folder's model from its checkpoints up to step `last`, and says which it is."""
    settings = job.config.train
    saved = [step for step in run.steps() if step <= last]
    validations = run.read_validations(last)
    best = validations.best(among=saved)
    if settings.average == 1 and best:
        steps = [best]
        source = f"step {best}, the best in validation ({_score(validations, best)})"
    else:
        steps = [step for step in steps_to_average(settings, last) if step in saved]
        source = f"the mean of {len(steps)} checkpoints, steps {steps[0]} to {last}" if steps[1:] else f"step {last}"
    draw_curves(run, settings, last)
    run.finish(Finish(last, settings.average, steps))
    checkpoints.delete_except(run.checkpoints, {*steps, *steps_to_keep(settings, run.steps(), validations)})

    if best and validations.best(among=[0, best]) == 0:
        log.warning(
            f"Fine-tuning did not help: step 0, which is {settings.init_from} itself, has {_score(validations, 0)}, "
            f"and the best trained step has {_score(validations, best)}."
        )
    _warn_if_worse_than_chance(job, run, last)
    log.info(f"The model is in {run.name}: {source}.")


def _score(validations: Validations, step: int) -> str:
    return VALIDATION_LABELS[validations.metric].format(validations.scores[step])


def _warn_if_worse_than_chance(job: Job, run: RunFolder, last: int) -> None:
    """Even guesses have the loss log(vocabulary size), with or without label smoothing."""
    chance = math.log(job.config.model.vocab_size)
    final = {key: value for record in run.read_metrics(last) if record["step"] == last for key, value in record.items()}
    name, loss = ("validation", final["val_loss"]) if "val_loss" in final else ("training", final.get("loss", 0))
    if not loss <= chance:
        log.warning(
            f"The run ended worse than chance: its {name} loss is {loss:.3f}, and guessing gives {chance:.3f}. "
            "Check optimizer.learning_rate, the number of steps and the corpus."
        )
