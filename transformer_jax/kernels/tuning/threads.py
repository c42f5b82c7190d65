"""Runs JAX in threads of their own.

A new thread is free of the trace and the mesh that its caller is in, and the caller can stop waiting for it.
"""

import atexit
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax

from transformer_jax.kernels import devices

EXIT_WAIT_SECONDS = 60

_running: set[futures.Future] = set()


def in_thread(function: Callable[..., Any], *arguments: Any) -> futures.Future:
    """Starts `function(*arguments)`, for the same device as the caller's code."""
    job: futures.Future = futures.Future()
    interpreter = devices.interpreting.value
    device = jax.config.jax_default_device

    def run() -> None:
        try:
            with devices.interpreting(interpreter), jax.default_device(device):
                job.set_result(function(*arguments))
        except Exception as error:  # each compiler has exceptions of its own
            job.set_exception(error)

    _running.add(job)
    job.add_done_callback(_running.discard)
    threading.Thread(target=run, daemon=True).start()
    return job


@atexit.register
def _wait_for_threads() -> None:
    """Waits for threads at exit: a compiler that returns to a Python that has shut down aborts the process."""
    futures.wait(list(_running), EXIT_WAIT_SECONDS)
