"""What tuning keeps on this host's disk: each problem's results, by chip and software."""

import contextlib
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jax
from etils import epath

from transformer_jax import files
from transformer_jax.kernels import devices
from transformer_jax.places import cache_folder


def machine() -> dict[str, str]:
    """The chip and the version of JAX, which are what a recorded choice holds for."""
    interpreter = devices.interpreting.value
    chip = f"{interpreter} interpreter" if interpreter else devices.target().device_kind
    return {"chip": chip, "jax": jax.__version__}


def machine_name() -> str:
    """A file name for the chip and all its software: JAX, the runtime under it, and the source of our kernels."""
    runtime = jax.lib.__version__ + jax.local_devices()[0].client.platform_version
    digest = hashlib.sha256(runtime.encode() + _source_digest()).hexdigest()[:8]
    return re.sub(r"[^\w.]+", "-", "{chip} jax {jax} {}".format(digest, **machine()))


def machine_folder() -> Path:
    return cache_folder() / "kernels" / machine_name()


def crash_folder() -> Path:
    return machine_folder() / "crashes"


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


class ResultCache:
    """A key-value store in a folder, with a JSON file for each problem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> Any:
        return read_json(self._path(key), {}).get(key)

    def put(self, key: str, value: Any) -> None:
        write_json(self._path(key), {key: value})

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def read_json(path: Path, default: Any) -> Any:
    """The JSON value in a file, or `default` if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return default
    return value if isinstance(value, type(default)) else default


def write_json(path: Path, value: Any) -> None:
    with contextlib.suppress(OSError):  # a full or read-only cache costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(epath.Path(path), json.dumps(value, indent=2).encode() + b"\n")
