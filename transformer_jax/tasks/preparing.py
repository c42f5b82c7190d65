"""Preparing corpora in the token cache: each shard is tokenised alone, and then each group is packed.

Every host of a job does this at the same time, and so may other jobs. `TokenCache` divides the work among them.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from transformer_jax.data import token_file
from transformer_jax.data.checked import DamagedFileError
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.groups import Groups
from transformer_jax.data.packing import RowShape, common_shape
from transformer_jax.data.prepared import PreparedCorpus
from transformer_jax.data.store import Index, TokenStore, token_dtype
from transformer_jax.data.token_cache import TokenCache, file_name
from transformer_jax.data.token_file import Contents, TokenFile
from transformer_jax.data.tokenized import TokenizedCorpus, read_each
from transformer_jax.errors import InputError
from transformer_jax.tasks.tokenizing import Block, Findings, Tokenizing, holds_pairs

if TYPE_CHECKING:
    from transformer_jax.tasks.task import Task

log = logging.getLogger(__name__)

HELD_OUT_TOKENS = 2**23  # of a larger held-out share, an even sample of this size is validated on
LOG_SECONDS = 60


def prepare_corpora(parts: Sequence[tuple["Task", Corpus]], max_length: int, cache: TokenCache) -> list[PreparedCorpus]:
    """Each corpus as its task's training rows, without its empty and overlong examples. All rows have one shape."""
    tokenized = [_tokenized(task.tokenizing(max_length), corpus, cache) for task, corpus in parts]
    groups = [_groups(corpus, tokens) for (_, corpus), tokens in zip(parts, tokenized, strict=True)]
    tasks = [task for task, _ in parts]
    shape = common_shape([_own_shape(*part, max_length, cache) for part in zip(tasks, tokenized, groups, strict=True)])
    prepared = []
    for task, tokens, its_groups in zip(tasks, tokenized, groups, strict=True):
        pack = functools.partial(task.pack, paired=tokens.summary.paired, shape=shape, training=True)
        prepared.append(PreparedCorpus(tokens, its_groups, shape, pack, task.batch, cache))
    return prepared


def held_out_sample(tokenizing: Tokenizing, corpus: Corpus, cache: TokenCache) -> TokenStore:
    """All of a held-out share, or an even sample of it if it is large."""
    tokens = _tokenized(tokenizing, corpus, cache)
    groups = Groups.of(tokens.summary, HELD_OUT_TOKENS)
    store = tokens.read(groups.spans(0))
    if groups.size == 1:
        return dataclasses.replace(store, summary=tokens.summary)  # which also counts what was cut or left out
    log.info(f"Validation takes an even sample of {len(store.tokens):,} of the {tokens.summary.tokens:,} tokens.")
    return store


def _groups(corpus: Corpus, tokens: TokenizedCorpus) -> Groups:
    if corpus.options and corpus.options.legacy:  # formats 1 and 2 packed and shuffled any corpus as a whole
        return Groups(tokens.summary.examples, size=1)
    return Groups.of(tokens.summary)


def _own_shape(task: "Task", tokens: TokenizedCorpus, groups: Groups, window: int, cache: TokenCache) -> RowShape:
    """The shape of rows that suits one corpus. Its first group and its longest examples stand for all of it."""

    def choose() -> bytes:
        lengths = tokens.read_lengths(groups.spans(0))
        if groups.size > 1:
            lengths = np.concatenate([lengths, tokens.longest])
        return json.dumps(task.row_shape(lengths, tokens.summary.paired, window)).encode()

    return RowShape(*json.loads(cache.load(file_name("shape", tokens.names, groups, window), choose)))


def _tokenized(tokenizing: Tokenizing, corpus: Corpus, cache: TokenCache) -> TokenizedCorpus:
    """A corpus's tokens. The shards that the cache lacks are tokenised."""
    shards = _ShardFiles(tokenizing, corpus, cache)
    cache.fill(shards.names, shards.make)
    token_files = []
    findings = Findings()
    for file, notes in read_each(shards.open, shards.names):
        token_files.append(file)
        findings.add(Findings.from_json(notes))
    return TokenizedCorpus(token_files, tokenizing.accept(corpus, findings), shards.repair)


class _ShardFiles:
    """The token file of each shard of a corpus."""

    def __init__(self, tokenizing: Tokenizing, corpus: Corpus, cache: TokenCache) -> None:
        self._tokenizing = tokenizing
        self._corpus_name = corpus.name
        self._cache = cache
        self._dtype = token_dtype(tokenizing.tokenizer)
        settings = _settings(tokenizing, corpus)
        self.names = [file_name("tokens", shard.key, settings) for shard in corpus.shards]
        self._shards = dict(zip(self.names, corpus.shards, strict=True))
        self._repairing = threading.RLock()  # many threads read, and may all find the same damage
        self._repaired: dict[str, TokenFile] = {}
        self._made = 0
        self._last_log = time.monotonic()

    def make(self, names: Iterator[str], expected: Contents | None = None) -> Iterator[str]:
        """Writes each file. Its shard is refused if it no longer gives the `expected` tokens."""
        for name, blocks in self._tokenizing.shard_blocks((name, self._shards[name].read) for name in names):
            findings = Findings()
            with self._cache.writing(name) as file:
                contents = token_file.write_examples(file, _noting(blocks, findings))
                if expected:
                    self._require_same(name, contents, expected)
                token_file.write_footer(file, contents, findings.to_json())
            yield name
            self._report_progress()

    def open(self, name: str) -> tuple[TokenFile, Any]:
        try:
            return TokenFile.open(self._cache.path(name), self._dtype)
        except DamagedFileError:
            with self._repairing:
                self._cache.repair(name, self.make)
            return TokenFile.open(self._cache.path(name), self._dtype)

    def repair(self, damaged: TokenFile) -> TokenFile:
        name = damaged.path.name
        with self._repairing:
            if self._repaired.get(name, damaged) is damaged:
                self._cache.repair(name, functools.partial(self.make, expected=damaged.contents))
                file, _ = self.open(name)
                self._require_same(name, file.contents, damaged.contents)  # another process may have made it
                self._repaired[name] = file
            return self._repaired[name]

    def _require_same(self, name: str, contents: Contents, expected: Contents) -> None:
        if contents != expected:
            raise InputError(
                f"{self._shards[name].name} has changed since this job began, and its tokens in {self._cache.folder} "
                "are damaged or gone. Put the text back, and resume the run"
            )

    def _report_progress(self) -> None:
        self._made += 1
        if time.monotonic() - self._last_log > LOG_SECONDS:
            log.info(f"Tokenised {self._made:,} of the {len(self.names):,} shards of {self._corpus_name} on this host.")
            self._last_log = time.monotonic()


def _noting(blocks: Iterator[Block], findings: Findings) -> Iterator[tuple[np.ndarray, Index]]:
    for block in blocks:
        findings.add(block.findings)
        yield block.tokens, block.index


def _settings(tokenizing: Tokenizing, corpus: Corpus) -> object:
    """All that decides a shard's tokens, besides its text. Runs with rows of any length share those of documents."""
    tokenizer = tokenizing.tokenizer
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(tokenizer.files().items())}
    limit = tokenizing.max_length if tokenizing.limits_documents or holds_pairs(corpus) else None
    return tokenizing.key, tokenizing.keep_all, limit, tokenizer.vocab_size, digests
