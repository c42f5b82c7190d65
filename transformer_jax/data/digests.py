"""A digest of each file's content, found without reading more than need be.

An object in a bucket goes by the store's own checksum. A file on a disk goes by its SHA-256, which stored runs'
fingerprints are made of. That of a large file is remembered for as long as its size and times stay the same.
"""

import contextlib
import hashlib
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from transformer_jax import files as writing
from transformer_jax.data.bucket_files import BucketFile
from transformer_jax.data.corpus_files import File, in_parallel, open_bytes
from transformer_jax.data.shards import key_of
from transformer_jax.errors import InputError
from transformer_jax.places import cache_folder

REMEMBERED_BYTES = 2**20  # a smaller file is hashed about as fast as it is looked up
SETTLED_SECONDS = 2  # a file that changed since then could change again within the same tick of its clock


def file_digests(files: Sequence[File]) -> dict[File, bytes]:
    """The digest of each file. Hosts take them in different orders, so those that share a cache share the work."""
    shuffled = random.Random().sample(files, len(files))
    return dict(zip(shuffled, in_parallel(_digest, shuffled), strict=True))


def require_unchanged(file: File, digest: bytes) -> None:
    """Refuses a file that no longer has that digest."""
    if _digest(file.as_it_is_now() if isinstance(file, BucketFile) else file) != digest:
        raise InputError(f"{file} has changed since this command began. Run it again once the file is complete")


def _digest(file: File) -> bytes:
    if isinstance(file, BucketFile):
        return hashlib.sha256(file.checksum.encode()).digest()
    return _remembered_sha256(file)


def _sha256(file: File) -> bytes:
    with open_bytes(file) as opened:
        return hashlib.file_digest(opened, "sha256").digest()


def _remembered_sha256(path: Path) -> bytes:
    status = path.stat()
    if status.st_size < REMEMBERED_BYTES:
        return _sha256(path)
    # The change time moves even where `cp -p` or `rsync` puts the modification time back.
    version = key_of(os.fspath(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_folder() / "digests" / version
    with contextlib.suppress(OSError):
        if len(digest := note.read_bytes()) == hashlib.sha256().digest_size:
            return digest

    is_settled = time.time() - status.st_ctime >= SETTLED_SECONDS
    digest = _sha256(path)
    if is_settled:
        with contextlib.suppress(OSError):  # a read-only cache only costs time
            note.parent.mkdir(parents=True, exist_ok=True)
            writing.write(epath.Path(note), digest)
    return digest
