"""From lines of text to their translations."""

import itertools
import logging
import re
from collections.abc import Sequence

from jaxtyping import PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data.corpus import Example
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.inference.search import translate_ids
from transformer_jax.inference.sentences import join_sentences, split_sentences
from transformer_jax.inference.shapes import Where, encode_within
from transformer_jax.models import ModelConfig

log = logging.getLogger(__name__)

# A prefix that is written in the line: T5's task, or a target language as Marian, M2M-100 and others name it.
_OWN_PREFIX = re.compile(r"(?:[Tt]ranslate (?:from )?\w+ (?:in)?to \w+:|>>[\w-]+<<|<2[\w-]+>|__[\w-]+__)\s*")


def translate(
    config: ModelConfig,
    variables: PyTree,
    tokenizer: Tokenizer,
    decode: DecodeConfig,
    lines: Sequence[str],
    prefix: str,
    where: Where,
    warn: bool = True,
) -> list[str]:
    """One line out for each line in. A blank one stays blank."""
    by_line = [sources_of(line, prefix, decode.split_sentences) for line in lines]
    places = [(line, number) for line, sources in enumerate(by_line) for number in range(1, len(sources) + 1)]

    def where_source(index: int) -> str:
        line, number = places[index]
        return f"{where(line)}, sentence {number}" if len(by_line[line]) > 1 else where(line)

    texts = list(itertools.chain.from_iterable(by_line))
    encoded = encode_within(tokenizer, texts, config.max_length - 1, where_source)
    sources = {index: [*ids, tokenizer.end_id] for index, ids in enumerate(encoded)}
    found = translate_ids(config, variables, tokenizer, decode, sources)
    if warn and (cut := [index for index in sources if found[index][-1] != tokenizer.end_id]):
        more = f" (and {len(cut) - 1} more)" if len(cut) > 1 else ""
        log.warning(f"{where_source(cut[0])}{more}: the translation had not ended at its length limit, and stops there")
    outputs = (" ".join(text.splitlines()).strip() for text in tokenizer.decode([found[index] for index in sources]))
    return [join_sentences(itertools.islice(outputs, len(sentences))) for sentences in by_line]


def sources_of(line: str, prefix: str, split: bool | None) -> list[str]:
    """What the model reads for a line: all of it, or each sentence, after the prefix.

    With `split=None`, the prefix decides. T5 translates single sentences, but its other tasks take whole texts.
    """
    line = line.strip()
    if (own := _OWN_PREFIX.match(line)) and own.end() < len(line):
        prefix, line = prefix + own[0], line[own.end() :]
    if split is None:
        split = prefix.lstrip().lower().startswith("translate")
    return [prefix + text for text in (split_sentences(line) if split else [line]) if text]


def scorable_pairs(
    config: ModelConfig, tokenizer: Tokenizer, decode: DecodeConfig, pairs: Sequence[Example], prefix: str
) -> list[Example]:
    """A pair's likelihood needs it in one piece, which a paragraph that is translated by sentences may not fit in."""

    def is_too_long(source: str, target: str) -> bool:
        if len(sources_of(source, prefix, decode.split_sentences)) < 2:
            return False
        lengths = len(tokenizer.encode([prefix + source])[0]), len(tokenizer.encode_targets([target])[0])
        return max(lengths) >= config.max_length

    too_long = [is_too_long(*pair.texts) for pair in pairs]
    if any(too_long):
        log.warning(
            f"Perplexity leaves out {sum(too_long):,} pair(s) of several sentences that the model cannot take in one "
            f"piece, the first in {pairs[too_long.index(True)].where}. BLEU and chrF count them."
        )
    return [pair for pair, left_out in zip(pairs, too_long, strict=True) if not left_out]
