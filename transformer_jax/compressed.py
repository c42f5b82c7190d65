"""The compressed formats, by their file extensions, for corpora that are read and outputs that are written."""

import bz2
import functools
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZSTD_WINDOW_BITS = 31  # what `zstd --long=31` writes, and the decoder refuses by default
DAMAGE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class Compression(NamedTuple):
    """What wraps an open binary file to read a format, and to write it. Neither closes that file."""

    reader: Callable[[Any], io.BufferedIOBase]
    writer: Callable[[Any], io.BufferedIOBase]


def _read_zstd(file: io.BufferedIOBase) -> io.BufferedIOBase:
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_BITS})


def _write_gzip(file: io.BufferedIOBase) -> io.BufferedIOBase:
    """With no name or time, so that the same text gives the same bytes."""
    return gzip.GzipFile("", "wb", fileobj=file, mtime=0)


_GZIP = Compression(gzip.open, _write_gzip)
_ZSTD = Compression(_read_zstd, functools.partial(zstd.ZstdFile, mode="wb"))
COMPRESSIONS = {
    ".gz": _GZIP,
    ".gzip": _GZIP,
    ".bz2": Compression(bz2.open, functools.partial(bz2.BZ2File, mode="wb")),
    ".xz": Compression(lzma.open, functools.partial(lzma.LZMAFile, mode="wb")),
    ".zst": _ZSTD,
    ".zstd": _ZSTD,
}
