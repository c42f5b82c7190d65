"""From lines of text to their translations."""

import itertools
import logging
from collections.abc import Sequence

from jaxtyping import PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.inference.search import translate_ids
from transformer_jax.inference.shapes import Where, encode_within
from transformer_jax.models import ModelConfig
from transformer_jax.tasks.sentences import join_sentences
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)


def translate(
    config: ModelConfig,
    variables: PyTree,
    tokenizer: Tokenizer,
    decode: DecodeConfig,
    lines: Sequence[str],
    reader: SourceReader,
    where: Where,
    warn: bool = True,
) -> list[str]:
    """One line out for each line in. A blank one stays blank."""
    by_line = [reader.read(line) for line in lines]
    places = [(line, number) for line, sources in enumerate(by_line) for number in range(1, len(sources) + 1)]

    def where_source(index: int) -> str:
        line, number = places[index]
        return f"{where(line)}, sentence {number}" if len(by_line[line]) > 1 else where(line)

    texts = list(itertools.chain.from_iterable(by_line))
    sources = dict(enumerate(source_ids(config, tokenizer, texts, where_source)))
    found = translate_ids(config, variables, tokenizer, decode, sources)
    if warn and (cut := [index for index in sources if found[index][-1] not in tokenizer.end_ids]):
        more = f" (and {len(cut) - 1} more)" if len(cut) > 1 else ""
        log.warning(f"{where_source(cut[0])}{more}: the translation had not ended at its length limit, and stops there")
    outputs = (" ".join(text.splitlines()).strip() for text in tokenizer.decode([found[index] for index in sources]))
    return [join_sentences(itertools.islice(outputs, len(sentences))) for sentences in by_line]


def source_ids(config: ModelConfig, tokenizer: Tokenizer, texts: Sequence[str], where: Where) -> list[list[int]]:
    """Each text's tokens, framed as in training."""
    room = config.max_length - len(tokenizer.as_source([]))
    return [tokenizer.as_source(ids) for ids in encode_within(tokenizer, texts, room, where)]
