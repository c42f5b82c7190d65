"""Turning a whole corpus into tokens, and accounting for what is lost on the way."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.store import StoreIndex, Summary, token_dtype
from transformer_jax.errors import InputError
from transformer_jax.progress import progress_bar
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer

BLOCK_CHARACTERS = 2**22  # are tokenised at a time
EXAMPLE_CHARACTERS = 32  # what an example costs beside its text, so that a block of empty ones ends too
CORES = min(os.cpu_count() or 1, 16)  # a block has at least a text for each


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


Encode = Callable[[Sequence[Example], Sequence[unknown.Tally]], list[Encoded]]


def write_tokens(
    out: BinaryIO,
    corpus: Corpus,
    encode: Encode,
    tokenizer: Tokenizer,
    pair_roles: Sequence[str] | None,
    max_length: int,
    keep_all: bool,
) -> StoreIndex:
    """Writes each example's context and target. It works a block at a time, on all cores.

    Examples that are empty or too long are counted and left out. `keep_all` refuses the long, and keeps the empty
    that still have a token to score.
    """
    tallies = [unknown.Tally(tokenizer), unknown.Tally(tokenizer, targets=True)]
    lengths = []
    gaps = []
    paired = False
    examples = empty = too_long = cut = text_bytes = tokens = 0
    with progress_bar("Tokenising", None) as update:
        for block in example_blocks(corpus.read()):
            paired = len(block[0].texts) > 1
            parts: list[list[int]] = []
            for example, encoded in zip(block, encode(block, tallies), strict=True):
                if encoded.is_empty and not (keep_all and encoded.target):
                    empty += 1
                elif not encoded.is_too_long:
                    parts += encoded.context, encoded.target
                    text_bytes += encoded.text_bytes
                    cut += encoded.is_cut
                    target_start = tokens + len(encoded.context)
                    for start, stop in encoded.gaps:
                        gaps.append((target_start + start, target_start + stop))
                    tokens = target_start + len(encoded.target)
                elif keep_all:
                    raise InputError(f"{example.where}: longer than the {max_length} tokens that the model takes")
                else:
                    too_long += 1
            out.write(np.fromiter(itertools.chain.from_iterable(parts), token_dtype(tokenizer)).tobytes())
            lengths.append(np.fromiter(map(len, parts), np.int32).reshape(-1, 2))
            examples += len(block)
            update(examples, "examples")

    side_names = [f"{role}s" for role in pair_roles] if paired and pair_roles else ["text"]
    report = report_unknown(corpus.name, tallies, side_names)
    if not examples:
        raise InputError(f"{corpus.name} holds no text")
    if keep_all and text_bytes <= 0:
        raise InputError(f"{corpus.name} holds no text to score")
    if 2 * (empty + too_long) > examples:
        lack = "have no assistant turn" if corpus.holds_conversations else "are empty or have an empty side"
        raise InputError(
            f"{corpus.name} loses most of its {examples:,} examples: {empty:,} {lack}, "
            f"and {too_long:,} are longer than data.max_length={max_length} tokens"
        )
    summary = Summary(paired, text_bytes, empty, too_long, report, cut)
    return StoreIndex(np.concatenate(lengths), summary, np.array(gaps, np.int64).reshape(-1, 2))


def example_blocks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """The examples in order, as many at a time as are tokenised together."""
    block: list[Example] = []
    characters = 0
    for example in examples:
        is_document = len(example.texts) == 1
        if block and is_document != (len(block[0].texts) == 1):
            raise InputError(f"{example.where}: a corpus cannot mix documents and pairs")
        if characters > BLOCK_CHARACTERS and len(block) >= CORES:
            yield block
            block = []
            characters = 0
        block.append(example)
        characters += sum(map(len, example.texts)) + EXAMPLE_CHARACTERS
    if block:
        yield block


def report_unknown(name: str, tallies: Sequence[unknown.Tally], side_names: Sequence[str]) -> str:
    """Names the unknown characters, and refuses a side that has so many that its loss would mean nothing."""
    reports = []
    for side, tally in zip(side_names, tallies, strict=False):
        if tally.counts:
            reports.append(tally.describe(f" of the {side}"))
        if tally.share > unknown.MOST_UNKNOWN:
            raise InputError(f"{name}: {reports[-1]}. Choose a model whose tokenizer covers this text")
    return "; ".join(reports)
