"""Autotuning: kernels are compared with the XLA path and timed on the user's own chip, and the fastest right one wins.

`trials` runs the candidates, `cache` remembers the results and the crashes, and `tuner` decides.
"""

from transformer_jax.kernels.tuning.trials import XLA, Problem
from transformer_jax.kernels.tuning.tuner import Rows, Tuner, active_tuner

__all__ = ["XLA", "Problem", "Rows", "Tuner", "active_tuner"]
