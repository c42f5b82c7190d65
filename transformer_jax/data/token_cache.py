"""A tokenised and packed corpus on disk, so that a resumed run need not prepare it again."""

import dataclasses
import hashlib
import json
import logging
import zlib
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from etils import epath

from transformer_jax import files
from transformer_jax.data.packing import Packing
from transformer_jax.data.store import NO_GAPS, StoreIndex, Summary, TokenStore
from transformer_jax.errors import is_out_of_memory

log = logging.getLogger(__name__)

VERSION = 2


def cached_tokens(
    folder: epath.Path,
    settings: tuple[object, ...],
    dtype: np.dtype,
    write_tokens: Callable[[BinaryIO], StoreIndex],
    pack: Callable[[TokenStore], Packing],
) -> tuple[TokenStore, Packing]:
    """The memory-mapped tokens in `folder`, and their packing. A damaged or outdated cache is made again.

    `settings` are all that decides the content. `write_tokens` writes the tokens, and gives their index.
    """
    key = hashlib.sha256(repr((VERSION, *settings)).encode()).hexdigest()[:16]
    tokens_path = folder / f"{key}.tokens"
    index_path = folder / f"{key}.npz"
    if cached := _read(tokens_path, index_path, dtype):
        return cached

    if index_path.exists():
        log.info(f"The token cache in {folder} is damaged, and is made again.")
    folder.rmtree(missing_ok=True)
    folder.mkdir(parents=True)
    with files.replacing(tokens_path) as out:
        index = write_tokens(out)
    store = TokenStore(files.memory_map(tokens_path, dtype), *index)
    packing = pack(store)
    _write_index(index_path, store, packing)
    return store, packing


def _write_index(path: epath.Path, store: TokenStore, packing: Packing) -> None:
    with files.replacing(path) as out:
        np.savez(
            out,
            lengths=store.lengths,
            gaps=store.gaps,
            summary=json.dumps(dataclasses.asdict(store.summary)),
            checksum=zlib.crc32(store.tokens.data),
            example=packing.example,
            skip=packing.skip,
            size=packing.size,
            row_starts=packing.row_starts,
            width=packing.row_length,
            source_width=packing.source_length,
        )


def _read(tokens_path: epath.Path, index_path: epath.Path, dtype: np.dtype) -> tuple[TokenStore, Packing] | None:
    """None if either file is missing or damaged. The index is a zip file, which has checksums of its own."""
    try:
        with index_path.open("rb") as file, np.load(file) as index:
            summary = Summary(**json.loads(index["summary"].item()))
            tokens = files.memory_map(tokens_path, dtype)
            store = TokenStore(tokens, index["lengths"], summary, index.get("gaps", NO_GAPS))
            if zlib.crc32(store.tokens.data) != index["checksum"]:
                return None
            packing = Packing(
                example=index["example"],
                skip=index["skip"],
                size=index["size"],
                row_starts=index["row_starts"],
                row_length=index["width"].item(),
                source_length=index["source_width"].item(),
            )
            return store, packing
    except Exception as error:  # the readers of zip and NumPy files share no narrower one
        if is_out_of_memory(error):
            raise
        return None
