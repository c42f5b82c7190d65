"""What the commands, unlike the library, may change about their process."""

import logging
import os
import sys
from pathlib import Path

# Merging the q, k and v products costs a GPU more in slices and concatenations than it saves.
XLA_FLAGS = {"xla_gpu_dot_merger_threshold_mb": "0"}


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # looked up each time: a progress bar replaces it


def set_up() -> None:
    """Call before importing JAX. Whatever the user has set stays as it is."""
    logger = logging.getLogger("transformer_jax")
    logger.handlers, logger.propagate = [_ToStderr()], False
    logger.setLevel(logging.INFO)

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "transformer-jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([*(f"--{k}={v}" for k, v in XLA_FLAGS.items() if k not in flags), flags]).strip()
