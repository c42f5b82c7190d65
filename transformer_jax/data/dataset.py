"""Packed rows of a corpus, and how each kind of model turns them into inputs, labels and weights."""

import dataclasses
import hashlib
import io
import json
import logging
import zlib

import numpy as np
from etils import epath
from jaxtyping import Int

from transformer_jax import files
from transformer_jax.data import packing
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.packing import Packing, ramps
from transformer_jax.data.store import Summary, TokenStore, token_dtype, write_tokens
from transformer_jax.errors import InputError, is_out_of_memory
from transformer_jax.models import ModelConfig
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

CACHE_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Dataset:
    store: TokenStore
    packing: Packing
    model: ModelConfig
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.packing.row_starts) - 1

    @property
    def fill(self) -> float:
        return float(self.packing.size.sum() / (len(self) * self.packing.width))

    @property
    def _starts_every_window(self) -> bool:
        conventions = self.tokenizer.conventions
        return bool(conventions and conventions.start_every_window and self.tokenizer.documents_need_start)

    def batch(self, rows: Int[np.ndarray, " rows"]) -> Batch:
        """The given rows. Those past the end are all padding."""
        plan, store = self.packing, self.store
        first = plan.row_starts[np.minimum(rows, len(self))]
        counts = plan.row_starts[np.minimum(rows + 1, len(self))] - first
        pieces = np.repeat(first, counts) + ramps(counts)
        example, skip = plan.example[pieces], plan.skip[pieces]
        begin, context = store.offsets[example], store.lengths[example, 0]
        slots = _Slots(counts, plan.size[pieces], plan.width)

        if self.model.kind == "encoder-decoder":
            source = _Slots(counts, context, plan.source_width)
            labels = slots.read(store.tokens, begin + context)
            inputs = {
                "source": source.read(store.tokens, begin),
                "target": slots.with_edge(np.roll(labels, 1, axis=1), slots.first, self.model.start_token),
                "source_segment_ids": source.segment_ids,
                "target_segment_ids": slots.segment_ids,
            }
            return Batch(inputs, labels, (slots.segment_ids != 0).astype(np.float32))

        tokens = slots.read(store.tokens, begin + skip)
        if self.model.kind == "decoder":
            if self._starts_every_window:
                tokens = slots.with_edge(tokens, slots.first, self.tokenizer.start_id)
            labels = slots.read(store.tokens, begin + skip + 1)
            scored = slots.lay_out(slots.position >= np.repeat(context - 1 - skip, slots.sizes)) != 0
        else:  # each piece stands between START and END, in place of the tokens on either side of it
            tokens = slots.with_edge(tokens, slots.first, self.tokenizer.start_id)
            labels = tokens = slots.with_edge(tokens, slots.first + slots.sizes - 1, self.tokenizer.end_id)
            scored = (slots.segment_ids != 0) & ~np.isin(tokens, list(self.tokenizer.special_ids))
        return Batch({"tokens": tokens, "segment_ids": slots.segment_ids}, labels, scored.astype(np.float32))


class _Slots:
    """Where the tokens of some pieces go in an array of rows, `counts[r]` pieces to row r."""

    def __init__(self, counts: np.ndarray, sizes: np.ndarray, width: int) -> None:
        self.shape, self.sizes = (len(counts), width), sizes
        rank, before = ramps(counts), sizes.cumsum() - sizes
        self.first = np.repeat(np.arange(len(counts)) * width, counts) + before - before[np.arange(len(sizes)) - rank]
        self.position = ramps(sizes)
        self.index = np.repeat(self.first, sizes) + self.position
        self.segment_ids = self.lay_out(np.repeat(rank + 1, sizes))

    def lay_out(self, values: np.ndarray) -> np.ndarray:
        flat = np.zeros(self.shape[0] * self.shape[1], np.int32)
        flat[self.index] = values
        return flat.reshape(self.shape)

    def read(self, tokens: np.ndarray, begin: np.ndarray) -> np.ndarray:
        return self.lay_out(tokens[np.repeat(begin, self.sizes) + self.position])

    def with_edge(self, rows: np.ndarray, edge: np.ndarray, token: int) -> np.ndarray:
        rows.flat[edge] = token
        return rows


def _pack(store: TokenStore, kind: str, max_length: int, training: bool) -> Packing:
    context, scored = store.lengths.T
    if store.summary.paired:
        sizes, sources = (scored, context) if kind == "encoder-decoder" else (context + scored - 1, 0 * context)
        return packing.pack_whole(sizes, sources, *packing.row_widths(sizes, sources))
    sizes, overhead = (scored, 0) if kind == "decoder" else (scored - 1, 2)
    return (packing.pack_running if training else packing.pack_windows)(sizes, max_length, overhead)


def _check_vocabulary(model: ModelConfig, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > model.vocab_size:
        raise InputError(f"the tokenizer has {tokenizer.vocab_size} pieces but the model only {model.vocab_size} rows")


def evaluation_dataset(corpus: Corpus, model: ModelConfig, tokenizer: Tokenizer, window: int | None = None) -> Dataset:
    """Every example exactly once, in memory. Documents are scored in windows of `window` tokens."""
    _check_vocabulary(model, tokenizer)
    out = io.BytesIO()
    lengths, summary = write_tokens(corpus, tokenizer, model.kind, model.max_length, out, keep_all=True)
    store = TokenStore(np.frombuffer(out.getbuffer(), token_dtype(tokenizer)), lengths, summary)
    if summary.unknown:
        log.warning(summary.unknown)
    return Dataset(store, _pack(store, model.kind, window or model.max_length, training=False), model, tokenizer)


def training_dataset(
    corpus: Corpus, model: ModelConfig, tokenizer: Tokenizer, max_length: int, cache: epath.Path
) -> Dataset:
    """Tokenised and packed once into `cache`, then memory-mapped. A damaged or outdated cache is made again."""
    _check_vocabulary(model, tokenizer)
    settings = CACHE_VERSION, corpus.fingerprint, model.kind, max_length, sorted(tokenizer.files().items())
    key = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
    tokens_path, index_path = cache / f"{key}.tokens", cache / f"{key}.npz"
    dtype = token_dtype(tokenizer)
    if cached := _read_cache(tokens_path, index_path, dtype):
        store, plan = cached
    else:
        if index_path.exists():
            log.info(f"The token cache in {cache} is damaged, and is made again.")
        cache.rmtree(missing_ok=True)
        cache.mkdir(parents=True)
        with files.replacing(tokens_path) as out:
            lengths, summary = write_tokens(corpus, tokenizer, model.kind, max_length, out, keep_all=False)
        store = TokenStore(files.memory_map(tokens_path, dtype), lengths, summary)
        plan = _pack(store, model.kind, max_length, training=True)
        _write_index(index_path, store, plan)
    if store.summary.unknown:
        log.warning(store.summary.unknown)
    return Dataset(store, plan, model, tokenizer)


def _write_index(path: epath.Path, store: TokenStore, plan: Packing) -> None:
    summary = json.dumps(dataclasses.asdict(store.summary))
    with files.replacing(path) as out:
        np.savez(out, lengths=store.lengths, summary=summary, checksum=zlib.crc32(store.tokens.data), **plan._asdict())


def _read_cache(tokens_path: epath.Path, index_path: epath.Path, dtype: np.dtype) -> tuple[TokenStore, Packing] | None:
    """None if either file is missing or damaged. The index is a zip file, which has checksums of its own."""
    try:
        with index_path.open("rb") as file, np.load(file) as index:
            plan = Packing(*(index[name] if index[name].ndim else index[name].item() for name in Packing._fields))
            summary = Summary(**json.loads(index["summary"].item()))
            store = TokenStore(files.memory_map(tokens_path, dtype), index["lengths"], summary)
            return (store, plan) if zlib.crc32(store.tokens.data) == index["checksum"] else None
    except Exception as error:  # the readers of zip and NumPy files share no narrower one
        if is_out_of_memory(error):
            raise
        return None
