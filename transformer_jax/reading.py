"""Reading the small files of a model folder, with one clear message if one is missing or damaged."""

import json
from typing import Any

from etils import epath

from transformer_jax.errors import InputError


def read_bytes(path: epath.PathLike) -> bytes:
    try:
        return (path if isinstance(path, epath.Path) else epath.Path(path)).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def read_json(path: epath.PathLike) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def parse_json(content: bytes, path: epath.PathLike) -> dict[str, Any]:
    """The JSON object in a file's content. `path` is only for messages."""
    try:
        parsed = json.loads(content)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object")
    return parsed
