"""What the commands, unlike the library, may change about their process."""

import atexit
import contextlib
import gc
import io
import logging
import os
import platform
import sys
from collections.abc import Collection
from pathlib import Path

from transformer_jax.cli import compilation_cache
from transformer_jax.errors import InputError

INTERPRET = "TRANSFORMER_JAX_INTERPRET"

# On a CPU, XLA allocates its working memory anew for every step and product, and page faults take a third of the time.
MALLOC = {
    "hugetlb": 1,  # large blocks come in huge pages
    "mmap_threshold": 2**25,  # smaller ones are kept for reuse
    "trim_threshold": 2**28,
    "top_pad": 2**26,
    "tcache_count": 0,  # cached slivers would keep a freed, aligned block from ever fitting again
    "mxfast": 0,
}
GLIBC_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # looked up each time: a progress bar replaces it


def set_up() -> None:
    """Sets up logging and the environment, before JAX is imported. A variable that the user has set stays."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a notebook's is not
        sys.stdout.reconfigure(encoding="utf-8")
    logger = logging.getLogger("transformer_jax")
    logger.handlers = [_ToStderr()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    _silence_orbax()
    for name in "gcsfs", "google.auth":  # they log each failure that we then explain, gcsfs with a traceback
        logging.getLogger(name).setLevel(logging.CRITICAL)

    compilation_cache.set_up()


def interpreter() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the "gpu" or "tpu" kernels are interpreted, if the environment asks for that."""
    name = os.environ.get(INTERPRET)
    if not name:
        return contextlib.nullcontext()
    from transformer_jax.kernels import mosaic
    from transformer_jax.kernels.attention import interpret

    if name not in ("gpu", "tpu"):
        raise InputError(f"{INTERPRET}={name}: it must be gpu or tpu")
    if name == "gpu" and (reason := mosaic.uninterpretable()):
        raise InputError(f"{INTERPRET}={name}: {reason}")
    return interpret(name)


def _silence_orbax() -> None:
    """Keeps an error that Orbax raises from being printed again, by its log and by each write that was under way."""

    def unless_abandoned_write(report: "sys.UnraisableHookArgs") -> None:
        # A KeyboardInterrupt that gets here is raised again: see interrupts.py.
        if str(report.exc_value) != "Event loop is closed" and report.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(report)

    sys.unraisablehook = unless_abandoned_write
    for name in "absl", "asyncio":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def keep_stdout_for_results() -> None:
    """Sends all but Python's own output to stderr, as Gloo, which joins CPU hosts, prints its progress on stdout."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)


def skip_garbage_collection_at_exit() -> None:
    """Spares the interpreter's last searches for cycles among JAX's objects, which take a fifth of a short command."""
    atexit.register(gc.freeze)


def restart_with_tuned_malloc(programs: Collection[str] = ("transformer-jax", "transformer_jax")) -> None:
    """Starts the process again with `GLIBC_TUNABLES`, which glibc reads only as a process starts.

    Only one of `programs` is restarted. Any other is a caller of ours, whose own code must not run twice.
    """
    before_arguments = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # ends in the script or the module
    is_the_program = len(before_arguments) > 1 and Path(before_arguments[-1]).name in programs
    if is_the_program and platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": GLIBC_TUNABLES})
