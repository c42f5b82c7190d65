"""JAX's cache of compiled programs, which the commands switch on. Our own folder for it is also kept in order."""

import contextlib
import logging
import os
import re
import secrets
import time
import warnings
from pathlib import Path
from typing import Any

from transformer_jax.places import cache_folder

log = logging.getLogger(__name__)

FOLDER = "JAX_COMPILATION_CACHE_DIR"
MOST_BYTES = 4 * 2**30
TRIM_EVERY_SECONDS = 3600
UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")  # JAX's warning


def set_up() -> None:
    """Call it before JAX is imported. A folder that the user has named is theirs to look after."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if FOLDER in os.environ:
        return
    folder = cache_folder()
    os.environ[FOLDER] = str(folder)
    with contextlib.suppress(OSError):  # there is no folder yet, it is read-only, or another process is at it
        _trim(folder)
    _replace_unreadable_entries(folder)


def _trim(folder: Path) -> None:
    """Deletes the entries that were used longest ago, down to MOST_BYTES.

    JAX's own limit takes a lock for each read, which fails without flock, and keeps the hosts of a job waiting.
    """
    stamp = folder / ".trimmed"
    if stamp.exists() and time.time() - stamp.stat().st_mtime < TRIM_EVERY_SECONDS:
        return
    stamp.touch()
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    total = 0
    for path in sorted(entries, key=lambda path: max(entries[path].st_atime, entries[path].st_mtime), reverse=True):
        total += entries[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _replace_unreadable_entries(folder: Path) -> None:
    """A kill or a full disk truncates an entry. JAX then warns and compiles, but writes over no file that exists."""
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **named: Any) -> None:
        if match := UNREADABLE.match(str(message)):
            with contextlib.suppress(OSError):
                for path in folder.glob(f"{match[1]}-*-cache"):  # the warning names the program, not the entry
                    path.unlink(missing_ok=True)
                return
        show(message, *details, **named)

    warnings.showwarning = delete_or_show


def use_only_if_shared() -> None:
    """Switches the cache off in a job whose hosts do not all see one folder.

    Only the first host writes entries. At a restart it alone would find them, and the others would wait for ever for
    its share of XLA's autotuning.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    from transformer_jax.parallel import hosts

    def switch(is_on: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", is_on)
        compilation_cache.reset_cache()

    folder = jax.config.jax_compilation_cache_dir if jax.config.jax_enable_compilation_cache else None
    switch(False)  # the hosts' messages are compiled programs too
    name = f".shared-{hosts.maximum(secrets.randbits(31))}"
    is_bucket = bool(folder and "://" in folder)
    probe = Path(folder, name) if folder and not is_bucket else None

    def leave_probe() -> None:
        if probe:
            with contextlib.suppress(OSError):
                probe.parent.mkdir(parents=True, exist_ok=True)
                probe.touch()

    hosts.on_leader(leave_probe)
    sees_probe = bool(probe and os.access(probe, os.F_OK))  # `exists` would raise in another user's folder
    is_shared = not hosts.maximum(not (is_bucket or sees_probe))
    if probe and sees_probe and hosts.is_leader():
        probe.unlink()
    switch(is_shared)
    if folder and not is_shared:
        log.info(f"The hosts do not share {folder}, so each start compiles anew. {FOLDER} can name a shared folder.")
