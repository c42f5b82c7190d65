"""Checking the texts and paths that a caller gives from Python."""

import os
import reprlib

from transformer_jax.errors import InputError


def checked_text(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name}: {reprlib.repr(text)} is not a string")
    try:
        return text.encode().decode()  # a plain str, which NumPy's are not
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        byte = f", and stands for the undecodable byte 0x{code - 0xDC00:02X}" if 0xDC80 <= code <= 0xDCFF else ""
        raise InputError(f"{name}: U+{code:04X} is a lone surrogate, not a character{byte}") from None


def checked_path(path: object, name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name}: {reprlib.repr(path)} is not a string or a path")
    return os.fspath(path)
