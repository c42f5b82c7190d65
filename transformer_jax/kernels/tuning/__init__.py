"""Autotuning: kernels are compared with the XLA path and timed on the user's own chip, and the fastest right one wins.

A *problem* is one operation at one shape, its *candidates* are the kernels that could do it, and a *trial* compiles,
checks and times one of them.

    tuner.py      `Tuner`, which the code being traced asks for a kernel: start here
    trials.py     runs the trials, on the random arrays of `inputs.py` and in the threads of `threads.py`
    decision.py   picks the winner from the trials
    cache.py      keeps the results on this host's disk
    crashes.py    keeps a list of the kernels that hung or crashed
"""

from transformer_jax.kernels.tuning.trials import XLA, Problem
from transformer_jax.kernels.tuning.tuner import Rows, Tuner, active_tuner

__all__ = ["XLA", "Problem", "Rows", "Tuner", "active_tuner"]
