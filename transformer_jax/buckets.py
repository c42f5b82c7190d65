"""Paths in Google Cloud Storage, served by gcsfs. Only files.py imports this module, once it is given such a path.

Left to itself, etils picks TensorFlow's client wherever that is installed, and else a gcsfs that remembers folder
listings for ever, so that one host would never see what another wrote.
"""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import gcsfs
from etils import epath
from etils.epath import backend, gpath
from gcsfs.retry import RETRIABLE_EXCEPTIONS, HttpError
from google.auth.exceptions import GoogleAuthError

from transformer_jax.errors import InputError, first_line

SIGN_IN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"

SECONDS_BETWEEN_WRITES = 1.0  # to one name, which is Cloud Storage's limit

_reachable: set[str] = set()
_written_at: dict[str, float] = {}  # the objects that this process wrote last


class _Client(gcsfs.GCSFileSystem):
    """gcsfs, with the errors of a file system."""

    async def _call(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super()._call(*args, **kwargs)
        except HttpError as error:
            raise (PermissionError if error.code == HTTPStatus.UNAUTHORIZED else OSError)(error.message) from error
        except (*RETRIABLE_EXCEPTIONS, GoogleAuthError) as error:  # the retries are used up
            raise OSError(first_line(error)) from error
        except OSError as error:
            if str(error).startswith("Forbidden"):  # gcsfs's word for a 403, which it later looks for itself
                raise PermissionError(f"Forbidden: {str(error).splitlines()[-1]}") from error
            raise


@functools.cache
def _client_of(process_id: int) -> _Client:
    # In a zonal bucket, an object is unfinished until it is finalized.
    return _Client(use_listings_cache=False, finalize_on_close=True)


def client() -> _Client:
    """This process's connection. One that was inherited through a fork would hang."""
    return _client_of(os.getpid())


class _Backend(type(backend.fsspec_backend)):  # type: ignore[misc]
    def fs(self, path: epath.PathLike) -> _Client:
        return client()


@epath.register_path_cls("gs://")  # Orbax and TensorFlow Datasets make paths of their own from strings
class BucketPath(gpath.PosixGPath):
    """A gs:// path."""

    _backend = _Backend()


def checked_path(url: str) -> BucketPath:
    """The path of a gs:// URL. The first one in each bucket proves that the bucket can be read."""
    bucket, _, name = url.removeprefix("gs://").partition("/")
    if not bucket:
        raise InputError(f"{url} names no bucket: write gs://BUCKET/PATH")
    if bucket not in _reachable:
        with explained(f"cannot read {url}"):
            try:
                client().call("GET", "b/{}/o", bucket, prefix=name, maxResults=1)
            except FileNotFoundError:
                raise InputError(f"cannot read {url}: there is no bucket named {bucket}") from None
        _reachable.add(bucket)
    return BucketPath(url)


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turns a refused request into one line that begins with `failure`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        if isinstance(error, PermissionError) and client().credentials.credentials is None:
            reason = f"no Google Cloud credentials were found: {SIGN_IN}"
        raise InputError(f"{failure}: {reason}") from None


def read_range(path: epath.Path, start: int, stop: int) -> bytes:
    try:
        return client().cat_file(os.fspath(path), start=start, end=stop)
    except OSError as error:
        if getattr(error.__cause__, "code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return b""
        raise


@contextlib.contextmanager
def uploading(path: epath.Path) -> Iterator[Any]:
    """Opens a stream to an object, which appears only if the block ends without an error."""
    file = client().open(os.fspath(path), "wb")
    try:
        yield file
    except BaseException:
        with contextlib.suppress(OSError):  # the bucket drops an abandoned upload by itself
            file.discard()
        file.closed = True  # closing it, as the garbage collector does, would publish the part that was written
        raise
    _wait_for_turn(os.fspath(path))
    with explained(f"cannot write {path}"):
        file.close()
    _written_at[os.fspath(path)] = time.monotonic()


def _wait_for_turn(url: str) -> None:
    for other, written_at in _written_at.copy().items():
        seconds_left = written_at + SECONDS_BETWEEN_WRITES - time.monotonic()
        if seconds_left <= 0:
            _written_at.pop(other, None)
        elif other == url:
            time.sleep(seconds_left)
