"""Which checkpoints a run keeps and averages, and when it has waited long enough for a better one."""

from collections.abc import Sequence

from transformer_jax.config.schema import TrainConfig
from transformer_jax.storage.run import averaged_steps
from transformer_jax.storage.validations import Validations


def is_out_of_patience(settings: TrainConfig, validations: Validations) -> bool:
    """Whether early stopping ends the run."""
    return settings.patience is not None and validations.since_improvement >= settings.patience


def steps_to_average(settings: TrainConfig, last_step: int) -> list[int]:
    """The checkpoints that `train.average` asks for in a run that ends at `last_step`."""
    return averaged_steps(last_step, settings.average, settings.checkpoint_every)


def steps_to_keep(settings: TrainConfig, saved: Sequence[int], validations: Validations) -> list[int]:
    """The `saved` steps that are still needed: the latest, the best, and those that may be averaged."""
    latest = saved[-settings.keep_checkpoints :]
    best = validations.best(among=saved)
    averaged = steps_to_average(settings, saved[-1])
    return [step for step in saved if step in latest or step == best or step in averaged]
