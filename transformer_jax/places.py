"""Where the package keeps files of its own."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns the folder for compiled programs and the kernels' timings. It can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "transformer-jax"
