"""A corpus as token ids, in one flat array."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.errors import InputError
from transformer_jax.progress import progress_bar
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import clean
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

NO_GAPS = np.zeros((0, 2), np.int64)
BLOCK_CHARACTERS = 2**22
CORES = min(os.cpu_count() or 1, 16)  # a block has a text for each
SAMPLE_CHARACTERS = 2**26  # at most this much of a corpus trains its tokenizer
SAMPLE_LINE_CHARACTERS = 2000
MAX_TOKEN_CHARACTERS = 64  # a text with more characters than this per allowed token is too long without tokenising it


@dataclasses.dataclass(frozen=True)
class Summary:
    """What tokenising found out about a corpus."""

    paired: bool  # whether its examples have several texts, and so are never cut
    text_bytes: int  # of the text that is scored
    empty: int  # examples left out for having no text
    too_long: int  # and for their length
    unknown: str = ""  # names the characters that the tokenizer lacks


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """A token store is a corpus's examples end to end. Each is a context, and then a target that is scored."""

    tokens: Int[np.ndarray, " tokens"]
    lengths: Int[np.ndarray, "examples 2"]  # of each context and target
    summary: Summary
    # The start and stop, in `tokens`, of each stretch within a target that is not scored after all.
    gaps: Int[np.ndarray, "gaps 2"] = dataclasses.field(default_factory=lambda: NO_GAPS)

    @functools.cached_property
    def offsets(self) -> Int[np.ndarray, " examples"]:
        """Where each example starts in `tokens`."""
        sizes = self.lengths.sum(axis=1, dtype=np.int64)
        return sizes.cumsum() - sizes

    def is_in_gap(self, indices: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """A token is in a gap if an odd number of the gaps' edges lie at or before it."""
        return np.searchsorted(self.gaps.ravel(), indices, side="right") % 2 == 1


class StoreIndex(NamedTuple):
    """All of a `TokenStore` but its tokens."""

    lengths: Int[np.ndarray, "examples 2"]
    summary: Summary
    gaps: Int[np.ndarray, "gaps 2"]


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    """The narrowest type in which a store can hold this tokenizer's ids."""
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4")


def train_tokenizer(corpus: Corpus, vocab_size: int, kind: str) -> Tokenizer:
    """Trains on an even sample of the corpus, halving it whenever it outgrows its bound."""
    sample: list[list[str]] = []
    size, stride = 0, 1
    with progress_bar("Reading", None) as update:
        for index, lines in enumerate(_sample_units(corpus.read(), kind)):
            if index % stride == 0:
                sample.append(lines)
                size += sum(map(len, lines))
                if size > SAMPLE_CHARACTERS:
                    sample, stride = sample[::2], stride * 2
                    size = sum(len(line) for lines in sample for line in lines)
            if index % 10_000 == 0:
                update(index, "")
    lines = [line for lines in sample for line in lines if line.strip()]
    if not lines:
        raise InputError(f"{corpus.name} holds no text")
    return SentencePieceTokenizer.train(lines, vocab_size, sentences=kind == "encoder-decoder", mask=kind == "encoder")


def _sample_units(examples: Iterable[Example], kind: str) -> Iterator[list[str]]:
    """Both sides of a pair together, so that no stride favours one language; a document line by line."""
    step = SAMPLE_LINE_CHARACTERS
    for example in examples:
        if kind == "encoder-decoder":
            source, target = (text[:step] for text in example.texts)
            yield [clean(source), target]
        else:
            for line in "\n".join(example.texts).split("\n"):
                yield from ([line[i : i + step]] for i in range(0, len(line), step))


def write_tokens(
    corpus: Corpus, tokenizer: Tokenizer, kind: str, max_length: int, out: BinaryIO, keep_all: bool
) -> tuple[Int[np.ndarray, "examples 2"], Summary]:
    """Tokenises a block at a time, on all cores. Documents of any length stay; pairs that are empty or longer than
    `max_length` are counted and left out, unless `keep_all`, which keeps the empty and refuses the long."""
    lengths, paired, text_bytes, empty, too_long, seen = [], False, 0, 0, 0, 0
    tallies = unknown.Tally(tokenizer), unknown.Tally(tokenizer, targets=True)
    with progress_bar("Tokenising", None) as update:
        for block in _blocks(corpus.read()):
            paired = len(block[0].texts) == 2
            kept: list[list[int]] = []
            sides = [[example.texts[side] for example in block] for side in range(1 + paired)]
            if kind == "encoder-decoder":
                sides[0] = list(map(tokenizer.clean_source, sides[0]))
            encoded = _encode(block, sides, tokenizer, tallies, max_length * MAX_TOKEN_CHARACTERS if paired else None)
            for example, texts, ids in zip(block, zip(*sides, strict=True), zip(*encoded, strict=True), strict=True):
                if not keep_all and not all(text.strip() for text in texts):
                    empty += 1
                elif not paired:
                    document = _document(ids[0], tokenizer, kind)
                    kept += document[:1], document[1:]
                    text_bytes += len(texts[0].encode()) - _unscored_bytes(document, tokenizer)
                elif parts := _pair(texts, ids, tokenizer, kind, max_length):
                    kept += parts
                    text_bytes += len(texts[1].encode())
                elif keep_all:
                    raise InputError(f"{example.where}: longer than the {max_length} tokens that the model takes")
                else:
                    too_long += 1
            out.write(np.fromiter(itertools.chain.from_iterable(kept), token_dtype(tokenizer)).tobytes())
            lengths.append(np.fromiter(map(len, kept), np.int32).reshape(-1, 2))
            update(seen := seen + len(block), "examples")
    report = _report_unknown(corpus, tallies, kind, paired)
    if not seen or (keep_all and text_bytes <= 0):
        raise InputError(f"{corpus.name} holds no text{' to score' if seen else ''}")
    if 2 * (empty + too_long) > seen:
        raise InputError(
            f"{corpus.name} loses most of its {seen:,} examples: {empty:,} are empty or have an empty side, "
            f"and {too_long:,} are longer than data.max_length={max_length} tokens"
        )
    return np.concatenate(lengths), Summary(paired, text_bytes, empty, too_long, report)


def _blocks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    block: list[Example] = []
    size = 0
    for example in examples:
        if block and ((size > BLOCK_CHARACTERS and len(block) >= CORES) or len(example.texts) != len(block[0].texts)):
            if len(example.texts) != len(block[0].texts):
                raise InputError(f"{example.where}: a corpus cannot mix documents and pairs")
            yield block
            block, size = [], 0
        block.append(example)
        size += sum(map(len, example.texts)) + 32
    if block:
        yield block


def _encode(
    block: list[Example],
    sides: list[list[str]],
    tokenizer: Tokenizer,
    tallies: Sequence[unknown.Tally],
    cut: int | None,
) -> list[list[list[int]]]:
    """The ids of each side's texts, up to `cut` characters. Each side's unknown characters go to its tally."""
    encoded = []
    for texts, encode, tally in zip(sides, (tokenizer.encode, tokenizer.encode_targets), tallies, strict=False):
        texts = [text[:cut] for text in texts]
        encoded.append(encode(texts))
        tally.add(texts, lambda index: block[index].where, encoded[-1])
    return encoded


def _document(ids: list[int], tokenizer: Tokenizer, kind: str) -> list[int]:
    return tokenizer.as_document(ids) if kind == "decoder" else [tokenizer.start_id, *ids, tokenizer.end_id]


def _unscored_bytes(document: list[int], tokenizer: Tokenizer) -> int:
    """Nothing predicts a document's first token, which is text where there is no start token."""
    return 0 if document[0] in tokenizer.special_ids else len(tokenizer.decode([document[:1]])[0].encode())


def _pair(
    texts: Sequence[str], ids: Sequence[list[int]], tokenizer: Tokenizer, kind: str, limit: int
) -> list[list[int]] | None:
    """The context and the tokens to predict, or None if they are too long."""
    if kind == "encoder-decoder":
        parts = [tokenizer.as_source(ids[0]), tokenizer.as_target(ids[1])]
        slots = max(map(len, parts))
    else:
        parts = [tokenizer.as_prompt(ids[0]), [*ids[1], tokenizer.end_id]]
        slots = sum(map(len, parts)) - 1
    return parts if slots <= limit and max(map(len, texts)) <= limit * MAX_TOKEN_CHARACTERS else None


def _report_unknown(corpus: Corpus, tallies: Sequence[unknown.Tally], kind: str, paired: bool) -> str:
    """Names the unknown characters, and refuses a side that has so many that its loss would mean nothing."""
    sides = ("sources", "targets") if kind == "encoder-decoder" else ("prompts", "answers") if paired else ("text",)
    reports = []
    for side, tally in zip(sides, tallies, strict=False):
        if tally.counts:
            reports.append(tally.describe(f" of the {side}"))
        if tally.share > unknown.MOST_UNKNOWN:
            raise InputError(f"{corpus.name}: {reports[-1]}. Choose a model whose tokenizer covers this text")
    return "; ".join(reports)
