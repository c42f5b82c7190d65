"""From lines of text to their translations."""

import logging
from collections.abc import Sequence

from jaxtyping import PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.inference.search import translate_ids
from transformer_jax.inference.shapes import Where, encode_within
from transformer_jax.models import ModelConfig

log = logging.getLogger(__name__)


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
    texts = [prefix + line.strip() if line.strip() else "" for line in lines]
    encoded = encode_within(tokenizer, texts, config.max_length - 1, where)
    sources = {i: [*ids, tokenizer.end_id] for i, ids in enumerate(encoded) if texts[i]}
    found = translate_ids(config, variables, tokenizer, decode, sources)
    if warn and (cut := sorted(i for i, ids in found.items() if ids[-1] != tokenizer.end_id)):
        more = f" (and {len(cut) - 1} more)" if len(cut) > 1 else ""
        log.warning(f"{where(cut[0])}{more}: the translation had not ended at its length limit, and stops there")
    outputs = tokenizer.decode([found.get(i, []) for i in range(len(lines))])
    return [" ".join(text.splitlines()).strip() for text in outputs]
