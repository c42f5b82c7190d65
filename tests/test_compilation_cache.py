import os
import subprocess
import sys
import warnings

import pytest

from transformer_jax.cli import compilation_cache

COMPILES = """
from transformer_jax.cli import process
process.set_up()
import jax
jax.jit(jax.numpy.sin)(1.0)
"""


def test_only_our_own_folder_is_trimmed_to_the_entries_used_last(tmp_path, monkeypatch):
    folder = tmp_path / "transformer-jax"
    folder.mkdir()
    for name, (read, written) in {"old-cache": (1, 1), "read-cache": (9, 2), "new-cache": (5, 5), "x": (0, 0)}.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (read, written))
    monkeypatch.setattr(compilation_cache, "MOST_BYTES", 25)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), compilation_cache.FOLDER: str(folder)})
    compilation_cache.set_up()
    assert (folder / "old-cache").exists()
    del os.environ[compilation_cache.FOLDER]
    compilation_cache.set_up()
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["new-cache", "read-cache", "x"]


@pytest.mark.slow
def test_a_truncated_entry_is_replaced(tmp_path, monkeypatch):
    monkeypatch.delenv(compilation_cache.FOLDER)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    subprocess.run([sys.executable, "-c", COMPILES], check=True)
    [entry] = tmp_path.glob("transformer-jax/jit_sin-*-cache")
    entry.write_bytes(entry.read_bytes()[:50])
    result = subprocess.run([sys.executable, "-c", COMPILES], check=True, capture_output=True, text=True)
    assert len(entry.read_bytes()) > 50 and not result.stderr
