"""Sending a TensorFlow Datasets dataset from the first host to those that lack it, so that only one prepares it.

The files travel over the job's own connections, as hosts need not share the folder that holds their datasets.
"""

import functools
import json
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax

from transformer_jax import files
from transformer_jax.data import tfds
from transformer_jax.parallel import hosts

log = logging.getLogger(__name__)

CHUNK_BYTES = 32 * 2**20


class _Offer(NamedTuple):
    """A dataset on the first host's disk."""

    name: str  # of a corpus in it
    full_name: str  # with its config and its version, which is also its folder among a host's datasets
    folder: str
    file_sizes: dict[str, int]


def send_datasets(corpus_names: Iterable[str]) -> None:
    """Gives every host the datasets among the first host's corpora. All hosts call this at once."""
    if jax.process_count() == 1:
        return
    offers = hosts.on_leader(lambda: _offers(corpus_names))
    for fields in json.loads(hosts.from_leader(json.dumps(offers).encode())):
        offer = _Offer(*fields)
        is_lacking = hosts.on_all(functools.partial(_lacks, offer))
        if hosts.maximum(is_lacking):
            log.info(f"Sending {offer.full_name} to the hosts that lack it, once.")
            _send(offer, is_lacking)


def _offers(corpus_names: Iterable[str]) -> list[_Offer]:
    offers = []
    for name in corpus_names:
        if name.startswith("tfds:") and (found := tfds.find(name)) and files.is_local(found.data_dir):
            sizes = {path.name: path.stat().st_size for path in Path(found.data_dir).iterdir() if path.is_file()}
            offers.append(_Offer(name, found.info.full_name, str(found.data_dir), sizes))
    return offers


def _lacks(offer: _Offer) -> bool:
    found = tfds.find(offer.name)
    return not found or found.info.full_name != offer.full_name


def _send(offer: _Offer, is_lacking: bool) -> None:
    """Each host that lacks the dataset gathers it in a temporary folder, which takes its name once it is whole."""
    destination = Path(tfds.data_folder(), offer.full_name)

    def make_folder() -> tempfile.TemporaryDirectory[str] | None:
        if not is_lacking:
            return None
        destination.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="incomplete.", dir=destination.parent)

    def read(file_name: str, start: int) -> bytes:
        return files.read_range(files.absolute(offer.folder) / file_name, start, start + CHUNK_BYTES)

    def append(file_name: str, chunk: bytes) -> None:
        if temporary:
            with Path(temporary.name, file_name).open("ab") as file:
                file.write(chunk)

    def finish() -> None:
        if temporary:
            with temporary:
                _rename_unless_taken(Path(temporary.name), destination)

    temporary = hosts.on_all(make_folder)
    for file_name, size in offer.file_sizes.items():
        for start in range(0, max(size, 1), CHUNK_BYTES):
            chunk = hosts.from_leader(hosts.on_leader(functools.partial(read, file_name, start)) or b"")
            hosts.on_all(functools.partial(append, file_name, chunk))
    hosts.on_all(finish)


def _rename_unless_taken(folder: Path, destination: Path) -> None:
    folder.chmod(folder.parent.stat().st_mode)  # a temporary folder is its owner's alone
    try:
        folder.rename(destination)
    except OSError:
        if not destination.is_dir():  # which another process of this host has just made
            raise
