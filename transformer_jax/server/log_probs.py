"""Tokens with their log-probabilities, in the two forms that OpenAI's completions and chats have."""

import functools
from collections.abc import Sequence
from typing import Any

from transformer_jax.engine import ScoredToken
from transformer_jax.inference.continuation import PARTIAL_CHARACTER
from transformer_jax.tokenizers.base import Tokenizer

IMPOSSIBLE = -9999.0  # stands for the log-probability of a banned token, as JSON has no infinity
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class TokenNames:
    """What each token is called."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.text = functools.cache(self._text)

    def name(self, token: int) -> str:
        """Its text. A special token, and one that holds part of a character, is spelt as in the vocabulary."""
        return self.text(token) or self.tokenizer.pieces([token])[0]

    def _text(self, token: int) -> str | None:
        """Its text within a longer one, with any space before it, if it is whole characters."""
        once, twice = self.tokenizer.decode([[token], [token, token]])
        return None if PARTIAL_CHARACTER in twice else twice.removeprefix(once)


class CompletionLogProbs:
    """The `logprobs` of one choice of a completion, a part at a time. Offsets count from the start of the prompt."""

    def __init__(self, names: TokenNames, prompt_text: str) -> None:
        self._names = names
        self._prompt_length = len(prompt_text)
        self._offset = 0
        self._partial: list[int] = []  # the tokens of a character that is not yet whole

    def of_prompt(self, first_token: int, scored: Sequence[ScoredToken]) -> dict[str, list]:
        """Nothing comes before the first token, so it has no probability."""
        offsets = self._offsets([first_token, *(token.token for token in scored)])
        return {
            "tokens": [self._names.name(first_token), *(self._names.name(token.token) for token in scored)],
            "token_logprobs": [None, *(_finite(token.log_prob) for token in scored)],
            "top_logprobs": [None, *map(self._top, scored)],
            "text_offset": offsets,
        }

    def of_output(self, scored: Sequence[ScoredToken]) -> dict[str, list]:
        self._offset = max(self._offset, self._prompt_length)
        return {
            "tokens": [self._names.name(token.token) for token in scored],
            "token_logprobs": [_finite(token.log_prob) for token in scored],
            "top_logprobs": list(map(self._top, scored)),
            "text_offset": self._offsets([token.token for token in scored]),
        }

    def _top(self, token: ScoredToken) -> dict[str, float]:
        """The likeliest tokens and the one that came. Of two with the same name, the likelier counts."""
        top: dict[str, float] = {}
        for candidate, log_prob in (token.top | {token.token: token.log_prob}).items():
            top.setdefault(self._names.name(candidate), _finite(log_prob))
        return top

    def _offsets(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            text = self._names.text(token)
            # Some tokenizers drop the space at the start of a text.
            if text is None or self._partial or self._offset == 0:
                self._partial.append(token)
                [text] = self._names.tokenizer.decode([self._partial])
                if text.endswith(PARTIAL_CHARACTER) and len(self._partial) < 2 * LONGEST_CHARACTER:
                    continue
                self._partial = []
            self._offset += len(text)
        return offsets


def chat_log_probs(names: TokenNames, scored: Sequence[ScoredToken]) -> dict[str, Any]:
    """The `logprobs` of a chat's choice."""

    def entry(token: int, log_prob: float) -> dict[str, Any]:
        text = names.text(token)
        return {
            "token": names.name(token),
            "logprob": _finite(log_prob),
            "bytes": list(text.encode()) if text else None,
        }

    content = [
        entry(token.token, token.log_prob) | {"top_logprobs": [entry(*other) for other in token.top.items()]}
        for token in scored
    ]
    return {"content": content, "refusal": None}


def _finite(log_prob: float) -> float:
    return max(log_prob, IMPOSSIBLE)
