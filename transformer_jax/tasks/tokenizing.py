"""Turning a corpus into tokens on all cores, and accounting for what is lost on the way."""

import collections
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Int

from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.store import NO_GAPS, Index, Summary, TokenStore, token_dtype
from transformer_jax.errors import InputError
from transformer_jax.progress import progress_bar
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

BLOCK_CHARACTERS = 2**22  # are scored at a time
THREAD_CHARACTERS = 2**19  # are tokenised at a time by each thread
EXAMPLE_CHARACTERS = 32  # what an example costs beside its text, so that a block of empty ones ends too
# The tokenizers spread a block over all cores themselves. Several blocks at once keep the cores busy while Python
# reads and frames, and where a block is one long document.
THREADS = min(os.cpu_count() or 1, 16)
ANY_TEXT = -1  # stands for the tokens of a text, to see what framing puts around them

Read = Callable[[], Iterator[Example]]


@dataclasses.dataclass(slots=True)
class Encoded:
    """An encoded example is a context, which the model is given, and then a target, on which it is scored."""

    context: list[int]
    target: list[int]
    text_bytes: int  # of the text that is scored
    is_empty: bool = False  # it has no text, or a side without any
    is_too_long: bool = False  # it can be neither cut nor fitted into a row
    gaps: Sequence[tuple[int, int]] = ()  # the spans of `target` that are not scored, such as a user's later turns
    is_cut: bool = False  # it lost the end of its text, to fit


@dataclasses.dataclass
class UnknownCounts:
    """The counts of an `unknown.Tally`, as plain values."""

    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    characters: int = 0
    first: str = ""

    def add(self, later: "UnknownCounts") -> None:
        for character, count in later.counts.items():
            self.counts[character] = self.counts.get(character, 0) + count
        self.characters += later.characters
        self.first = self.first or later.first

    def as_tally(self, tokenizer: Tokenizer) -> unknown.Tally:
        tally = unknown.Tally(tokenizer)
        tally.counts.update(self.counts)
        tally.characters = self.characters
        tally.first = self.first
        return tally


@dataclasses.dataclass
class Findings:
    """All that tokenising some examples showed. Those of blocks add up to a shard's, and those to a corpus's."""

    summary: Summary = dataclasses.field(default_factory=Summary)
    first: str = ""  # where the first example is
    unknown: list[UnknownCounts] = dataclasses.field(default_factory=lambda: [UnknownCounts(), UnknownCounts()])

    def add(self, later: "Findings") -> None:
        if self.first and later.first and self.summary.paired != later.summary.paired:
            raise _mixed(later.first)
        self.summary += later.summary
        self.first = self.first or later.first
        for side, later_side in zip(self.unknown, later.unknown, strict=True):
            side.add(later_side)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Findings":
        return cls(Summary(**stored["summary"]), stored["first"], [UnknownCounts(**side) for side in stored["unknown"]])


@dataclasses.dataclass(frozen=True)
class Block:
    """Some consecutive examples, tokenised."""

    tokens: Int[np.ndarray, " tokens"]
    index: Index
    findings: Findings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokenizing:
    """How a task turns examples into tokens. Examples that are empty or too long are counted and left out."""

    encode: Callable[[Sequence[Example], Sequence[unknown.Tally]], list[Encoded]]
    # `Task.frame`, if all that `encode` does to a document is to frame its tokens. Documents then take a faster way.
    frame_document: Callable[[Sequence[list[int]]], tuple[list[int], list[int]]] | None
    tokenizer: Tokenizer
    key: object  # tells this `encode` from any other with the same tokenizer
    pair_roles: Sequence[str] | None
    max_length: int
    limits_documents: bool  # whether `max_length` applies to single texts too, and not only to pairs
    keep_all: bool  # refuses the long examples, and keeps the empty that still have a token to score

    def in_memory(self, corpus: Corpus) -> TokenStore:
        """A whole corpus."""
        blocks = [block for _, blocks in self.shard_blocks([(corpus.name, corpus.read)]) for block in blocks]
        findings = Findings()
        for block in blocks:
            findings.add(block.findings)
        summary = self.accept(corpus, findings)
        tokens = np.concatenate([block.tokens for block in blocks])
        return Index.joined([block.index for block in blocks]).store(tokens, summary)

    def shard_blocks(self, shards: Iterable[tuple[str, Read]]) -> Iterator[tuple[str, Iterator[Block]]]:
        """Each shard's name, and its blocks, which must be used up before the next shard is asked for.

        The threads work a few blocks ahead, and across the ends of shards, so that small shards keep them busy too.
        """
        examples = 0

        def until_end(block: Block | None) -> Iterator[Block]:
            nonlocal examples
            while block:
                examples += block.findings.summary.examples_read
                update(examples, "examples")
                yield block
                _, block = next(results)

        with progress_bar("Tokenising", None) as update, ThreadPoolExecutor(THREADS) as pool:
            results = _in_order(self._submitted(shards, pool), ahead=THREADS + 1)
            for name, first_block in results:
                yield name, until_end(first_block)

    def _submitted(
        self, shards: Iterable[tuple[str, Read]], pool: ThreadPoolExecutor
    ) -> Iterator[tuple[str, Future[Block] | None]]:
        """Starts on each block as it is asked for. None marks the end of a shard."""
        for name, read in shards:
            for examples in example_blocks(read(), THREAD_CHARACTERS):
                yield name, pool.submit(self._block, examples)
            yield name, None

    def _block(self, examples: Sequence[Example]) -> Block:
        tallies = [unknown.Tally(self.tokenizer), unknown.Tally(self.tokenizer, targets=True)]
        paired = len(examples[0].texts) > 1
        tokenize = self._documents if self.frame_document and not paired else self._examples
        tokens, index, losses = tokenize(examples, tallies)
        unknown_counts = [UnknownCounts(dict(tally.counts), tally.characters, tally.first) for tally in tallies]
        return Block(tokens, index, Findings(index.summary(paired) + losses, examples[0].where, unknown_counts))

    def _examples(self, examples: Sequence[Example], tallies: list[unknown.Tally]) -> tuple[np.ndarray, Index, Summary]:
        """The tokens and the index of the examples that are kept, and counts of those that were cut or left out."""
        kept = []
        empty = 0
        too_long = 0
        for example, encoded in zip(examples, self.encode(examples, tallies), strict=True):
            if encoded.is_empty and not (self.keep_all and encoded.target):
                empty += 1
            elif not encoded.is_too_long:
                kept.append(encoded)
            elif self.keep_all:
                raise InputError(f"{example.where}: longer than the {self.max_length} tokens that the model takes")
            else:
                too_long += 1

        tokens, index = as_arrays(kept, token_dtype(self.tokenizer))
        return tokens, index, Summary(empty=empty, too_long=too_long, cut=sum(encoded.is_cut for encoded in kept))

    def _documents(
        self, examples: Sequence[Example], tallies: list[unknown.Tally]
    ) -> tuple[np.ndarray, Index, Summary]:
        """The same for training documents, with no Python object for a token. Training needs no count of bytes."""
        assert self.frame_document
        context, target = self.frame_document([[ANY_TEXT]])
        frame = np.array(context + target)
        [place] = np.flatnonzero(frame == ANY_TEXT)
        before, after = frame[:place], frame[place + 1 :]

        texts = [example.texts[0] for example in examples]
        all_ids = self.tokenizer.encode_arrays(texts)
        tallies[0].add(texts, lambda index: examples[index].where, all_ids)
        kept = [ids for text, ids in zip(texts, all_ids, strict=True) if text and not text.isspace()]
        parts = [part for ids in kept for part in (before, ids, after)] or [frame[:0]]
        tokens = np.concatenate(parts, dtype=token_dtype(self.tokenizer), casting="unsafe")

        sizes = np.fromiter(map(len, kept), np.int32) + len(before) + len(after)
        lengths = np.stack([np.full_like(sizes, len(context)), sizes - len(context)], axis=1)
        zeros = np.zeros_like(sizes)
        index = Index(lengths, text_bytes=zeros, gap_counts=zeros, gaps=NO_GAPS)
        return tokens, index, Summary(empty=len(texts) - len(kept))

    def accept(self, corpus: Corpus, findings: Findings) -> Summary:
        """The summary of a whole corpus. One of which too little can be used is refused."""
        summary = findings.summary
        side_names = [f"{role}s" for role in self.pair_roles] if summary.paired and self.pair_roles else ["text"]
        report = report_unknown(corpus.name, [side.as_tally(self.tokenizer) for side in findings.unknown], side_names)
        if not summary.examples_read:
            raise InputError(f"{corpus.name} holds no text")
        if self.keep_all and summary.text_bytes <= 0:
            raise InputError(f"{corpus.name} holds no text to score")
        if 2 * summary.examples < summary.examples_read:
            lack = "have no assistant turn" if corpus.holds_conversations else "are empty or have an empty side"
            raise InputError(
                f"{corpus.name} loses most of its {summary.examples_read:,} examples: {summary.empty:,} {lack}, "
                f"and {summary.too_long:,} are longer than data.max_length={self.max_length} tokens"
            )
        if report:
            log.warning(report)
        return summary


def as_arrays(examples: Sequence[Encoded], dtype: np.dtype) -> tuple[Int[np.ndarray, " tokens"], Index]:
    """The tokens of some examples end to end, and their index."""
    parts = [part for example in examples for part in (example.context, example.target)]
    lengths = np.fromiter(map(len, parts), np.int32).reshape(-1, 2)
    gaps = [len(example.context) + edge for example in examples for gap in example.gaps for edge in gap]
    index = Index(
        lengths=lengths,
        text_bytes=np.array([example.text_bytes for example in examples], np.int32),
        gap_counts=np.array([len(example.gaps) for example in examples], np.int32),
        gaps=np.array(gaps, np.int32).reshape(-1, 2),
    )
    return np.fromiter(itertools.chain.from_iterable(parts), dtype, lengths.sum(dtype=np.int64)), index


def _in_order(work: Iterator[tuple[str, Future[Block] | None]], ahead: int) -> Iterator[tuple[str, Block | None]]:
    """The results of the work, of which `ahead` items are under way.

    An error in reading comes after all that was read before it, so the shards before a bad one are finished.
    """
    pending: collections.deque[tuple[str, Future[Block] | None]] = collections.deque()
    error = None
    while True:
        try:
            pending.extend(itertools.islice(work, ahead + 1 - len(pending)))
        except InputError as raised:
            error = raised
        if not pending:
            break
        name, future = pending.popleft()
        yield name, future.result() if future else None
    if error:
        raise error


def example_blocks(examples: Iterable[Example], most_characters: int = BLOCK_CHARACTERS) -> Iterator[list[Example]]:
    """The examples in order, as many at a time as are tokenised together."""
    block: list[Example] = []
    characters = 0
    for example in examples:
        is_document = len(example.texts) == 1
        if block and is_document != (len(block[0].texts) == 1):
            raise _mixed(example.where)
        if characters > most_characters:
            yield block
            block = []
            characters = 0
        block.append(example)
        characters += sum(map(len, example.texts)) + EXAMPLE_CHARACTERS
    if block:
        yield block


def holds_pairs(corpus: Corpus) -> bool:
    """Whether a corpus starts with a pair or a conversation, and not with a document. It cannot have both."""
    return any(len(example.texts) > 1 for example in itertools.islice(corpus.read(), 1))


def _mixed(where: str) -> InputError:
    return InputError(f"{where}: a corpus cannot mix documents and pairs")


def report_unknown(name: str, tallies: Sequence[unknown.Tally], side_names: Sequence[str]) -> str:
    """Names the unknown characters, and refuses a side that has so many that its loss would mean nothing."""
    reports = []
    for side, tally in zip(side_names, tallies, strict=False):
        if tally.counts:
            reports.append(tally.describe(f" of the {side}"))
        if tally.share > unknown.MOST_UNKNOWN:
            raise InputError(f"{name}: {reports[-1]}. Choose a model whose tokenizer covers this text")
    return "; ".join(reports)
