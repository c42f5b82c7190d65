"""Autotuning: kernels are compared with the XLA path and timed on the user's own chip, and the fastest right one wins.

`trials` runs the candidates, `decision` picks the winner, `cache` and `crashes` remember, and `tuner` serves a job.
"""

from transformer_jax.kernels.tuning.trials import XLA, Problem
from transformer_jax.kernels.tuning.tuner import Rows, Tuner, active_tuner

__all__ = ["XLA", "Problem", "Rows", "Tuner", "active_tuner"]
