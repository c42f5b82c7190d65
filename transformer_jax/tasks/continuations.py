"""The tokens with which a language model scores the continuation of a context.

They are those of lm-evaluation-harness's `loglikelihood`, so that scores compare with published ones:

- White space at the end of the context moves to the continuation, as a word's token has the space before it.
- The two are tokenised as one text, and the continuation is what comes after as many tokens as the context alone has.
- An empty context is the start token.
- A context that leaves the continuation no room loses its first tokens.
"""

import logging
from collections.abc import Sequence

from transformer_jax.data.corpus import Example
from transformer_jax.tasks.texts import MAX_TOKEN_CHARACTERS
from transformer_jax.tasks.tokenizing import Encoded
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)


def encode_continuations(
    tokenizer: Tokenizer, pairs: Sequence[Example], max_length: int, tallies: Sequence[unknown.Tally]
) -> list[Encoded]:
    """Each pair of a context and a continuation. The unknown characters of each side go to its tally."""
    most_characters = (max_length + 1) * MAX_TOKEN_CHARACTERS  # more cannot fit, so they are not tokenised
    contexts = []
    continuations = []
    for pair in pairs:
        context, continuation = pair.texts
        stripped = context.rstrip()
        contexts.append(stripped[-most_characters:])
        continuations.append(context[len(stripped) :] + continuation)
    wholes = [context + rest[:most_characters] for context, rest in zip(contexts, continuations, strict=True)]
    for tally, texts in zip(tallies, (contexts, continuations), strict=True):
        tally.add(texts, lambda index: pairs[index].where)

    encoded = []
    shortened = []
    split_tokens = []
    all_ids = tokenizer.encode(contexts), tokenizer.encode(wholes)
    for pair, continuation, context_ids, whole_ids in zip(pairs, continuations, *all_ids, strict=True):
        if whole_ids[: len(context_ids)] != context_ids:
            split_tokens.append(pair)
            if len(whole_ids) <= len(context_ids):  # nothing would be scored, which the harness refuses
                context_ids = _shared_start(context_ids, whole_ids)
        target = whole_ids[len(context_ids) :]
        prompt = tokenizer.as_prompt(context_ids)
        room = max_length + 1 - len(target)  # the last token is only a label
        is_too_long = room < 1 or len(continuation) > most_characters
        if len(prompt) > room and not is_too_long:
            shortened.append(pair)
            prompt = prompt[-room:]
        encoded.append(Encoded(prompt, target, len(continuation.encode()), is_too_long=is_too_long))

    _warn(shortened, f"the context loses its beginning, as the model takes {max_length:,} tokens")
    _warn(split_tokens, "a token spans the context's end, so the continuation's tokens do not spell exactly its text")
    return encoded


def _shared_start(ids: list[int], others: list[int]) -> list[int]:
    differences = (index for index, (token, other) in enumerate(zip(ids, others, strict=False)) if token != other)
    return ids[: next(differences, len(others))]


def _warn(pairs: Sequence[Example], problem: str) -> None:
    if pairs:
        more = f" (and {len(pairs) - 1:,} more)" if len(pairs) > 1 else ""
        log.warning(f"{pairs[0].where}{more}: {problem}")
