"""What goes into the engine, and what comes out."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from transformer_jax.decoding.sampling import Sampling

FinishReason = Literal["end_token", "length_limit", "cancelled", "numerical_failure"]


class Request(NamedTuple):
    """One text to decode. Requests share a batch whatever their settings, and none changes another's text."""

    tokens: Sequence[int]  # the prompt or the source, with its special tokens
    max_tokens: int  # new ones, with the end token. The model's last position ends a text too.
    sampling: Sampling = Sampling()  # beam search draws nothing, and reads neither this nor the seed
    seed: int = 0  # of 64 bits
    stream: bool = False  # whether sampled tokens are reported as they come, or all at the end
    forced: Sequence[int] = ()  # the first new tokens, under a strategy that `forces_tokens`

    # Only a `FixedEngine` takes these.
    start_token: int | None = None  # a translator's first input to its decoder, in place of the runner's
    top_tokens: int | None = None  # if set, sampled tokens come `scored`, each with this many of the likeliest
    scores_prompt: bool = False  # whether the first update has the `scored_prompt`


class ScoredToken(NamedTuple):
    """A token, and how likely the model finds it and the likeliest others in its place."""

    token: int
    log_prob: float
    top: dict[int, float]  # log-probabilities by token, likeliest first


class Hypothesis(NamedTuple):
    """One output of a beam search."""

    tokens: list[int]
    score: float


class Update(NamedTuple):
    """What has happened to a request since its last update."""

    request_id: int
    tokens: list[int]  # the new ones, with any end token. From beam search, the whole best hypothesis.
    log_probs: list[float] | None = None  # from sampling: of each new token, under the model
    score: float | None = None  # from beam search: the hypothesis's log-probability over its length penalty
    finish_reason: FinishReason | None = None  # set in a request's last update, and only there
    finished: Sequence[Hypothesis] = ()  # from a search for several: all that it kept, best first
    scored: Sequence[ScoredToken] = ()  # the new tokens
    scored_prompt: Sequence[ScoredToken] = ()  # from its second token on
