"""Subword sampling: other ways to cut the same text, in the manner of BPE-dropout (Provilkov et al., 2020).

A token is now and then split into two shorter ones, each of which may be split again. The draws are seeded by the
tokens, so that a text is cut in the same way on any host, in any thread and in any order of the corpus.
"""

import random
import zlib

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

SPLIT_RATE = 0.1  # the share of the tokens that are split, of those that can be


class SubwordSampler:
    """One sampled segmentation of any text. Each `seed` gives another."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        if not isinstance(tokenizer, SentencePieceTokenizer):
            raise InputError("data.segmentations needs a tokenizer that was trained here, or a SentencePiece file")
        self._seed = seed
        ids = tokenizer.text_pieces
        self._splits: dict[int, list[tuple[int, int]]] = {}
        for piece, token in ids.items():
            halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
            if splits := [(ids[left], ids[right]) for left, right in halves if left in ids and right in ids]:
                self._splits[token] = splits

    def sample(self, ids: list[int]) -> list[int]:
        """Tokens that spell the same text. Special tokens and symbols stay whole."""
        rng = random.Random(zlib.crc32(repr((self._seed, ids)).encode()))
        sampled = []
        waiting = ids[::-1]
        while waiting:
            token = waiting.pop()
            if token in self._splits and rng.random() < SPLIT_RATE:
                splits = self._splits[token]
                left, right = splits[int(rng.random() * len(splits))]
                waiting += right, left
            else:
                sampled.append(token)
        return sampled
