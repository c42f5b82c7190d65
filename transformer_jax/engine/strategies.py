"""How the engine chooses tokens: by beam search or by sampling. Either goes on from a prompt or from a source."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from transformer_jax.decoding.beam import BeamSearch, BeamState, Hypotheses
from transformer_jax.decoding.constraints import right_aligned
from transformer_jax.decoding.sampling import Sampler, SamplerState, Sampling
from transformer_jax.engine.runners import Runner, Started

State = Any  # a named tuple with `done`, `lengths` and a `cache`, whose arrays have the rows first


class RowInputs(NamedTuple):
    """Some requests as arrays, one in each row. A row of zeros is done from the start."""

    tokens: Int[Array, "rows length"]
    lengths: Int[Array, " rows"]
    limits: Int[Array, " rows"]
    sampling: Sampling
    key_data: UInt32[Array, "rows 2"]
    forced: Int[Array, "rows steps"] | None = None


class RowResults(NamedTuple):
    """What the host reads of each row."""

    done: Bool[Array, " rows"]
    failed: Bool[Array, " rows"]  # its logits were NaN or infinite
    steps: Int[Array, " rows"]  # that it has taken. A search goes on past the end of its best hypothesis.
    tokens: Int[Array, "rows steps"]
    lengths: Int[Array, " rows"]
    log_probs: Float[Array, "rows steps"] | None = None
    scores: Float[Array, " rows"] | None = None
    finished: Hypotheses | None = None


class Strategy(Protocol):
    """A way to choose tokens. It is hashable, and equal strategies share their compiled programs."""

    @property
    def beams(self) -> int: ...

    @property
    def end_ids(self) -> list[int]: ...

    @property
    def can_stream(self) -> bool:
        """Whether a token is final once it is chosen."""

    @property
    def forces_tokens(self) -> bool:
        """Whether requests may have `forced` tokens."""

    def trailing_steps(self, extra_length: int) -> int:
        """About how many steps a row takes after its text has ended, while other beams could still beat that text.

        A text may be `extra_length` tokens longer than its source.
        """

    def start(self, runner: Runner, variables: PyTree, inputs: RowInputs, steps: int) -> State:
        """A state with room for `steps` tokens in each row."""

    def start_from(self, started: Started, inputs: RowInputs, steps: int) -> State:
        """`start` for rows whose inputs have been read. Beam search takes only sources in this way."""

    def extend(self, runner: Runner, variables: PyTree, state: State) -> State:
        """The state after one more step."""

    def shorten(self, state: State, steps: int) -> State:
        """The state with room for only `steps` tokens. Its cache is left as it is."""

    def results(self, state: State) -> RowResults: ...


@dataclasses.dataclass(frozen=True)
class BeamStrategy:
    """Beam search in each row."""

    search: BeamSearch
    forces_tokens: bool = False
    can_stream = False

    @property
    def beams(self) -> int:
        return self.search.beams

    @property
    def end_ids(self) -> list[int]:
        return self.search.end_ids

    def trailing_steps(self, extra_length: int) -> int:
        # The more that length is rewarded, the later the last beams give up. The formula is a rule of thumb.
        lookahead = self.search.lookahead
        horizon = extra_length if lookahead is None else min(extra_length, lookahead)
        return round(horizon * min(self.search.alpha**2 / 4, 1))

    def start(self, runner: Runner, variables: PyTree, inputs: RowInputs, steps: int) -> BeamState:
        started = runner.start(variables, inputs.tokens, inputs.lengths, self.beams, steps)
        if started.start_tokens is not None:
            return self.start_from(started, inputs, steps)

        # The prefill has taken the model's first step already.
        assert started.logits is not None
        logits = jnp.repeat(started.logits[:, None], self.beams, axis=1)
        state = self.search.start(jnp.zeros_like(inputs.lengths), started.cache, steps, inputs.limits)
        return self.search.extend(lambda _, cache: (logits, cache), state._replace(forced=inputs.forced), runner.follow)

    def start_from(self, started: Started, inputs: RowInputs, steps: int) -> BeamState:
        assert started.start_tokens is not None
        state = self.search.start(started.start_tokens, started.cache, steps, inputs.limits)
        return state._replace(forced=inputs.forced)

    def extend(self, runner: Runner, variables: PyTree, state: BeamState) -> BeamState:
        return self.search.extend(functools.partial(runner.step, variables), state, runner.follow)

    def shorten(self, state: BeamState, steps: int) -> BeamState:
        finished = state.finished._replace(tokens=state.finished.tokens[..., :steps])
        return state._replace(tokens=state.tokens[..., :steps], finished=finished, forced=_first(state.forced, steps))

    def results(self, state: BeamState) -> RowResults:
        best = self.search.best(state)
        return RowResults(
            done=state.done,
            failed=jnp.isnan(state.log_probs[:, 0]) | ~jnp.isfinite(best.scores[:, 0]),
            steps=state.lengths,
            tokens=best.tokens[:, 0],
            lengths=best.lengths[:, 0],
            scores=best.scores[:, 0],
            finished=state.finished if self.search.n_best > 1 else None,
        )


@dataclasses.dataclass(frozen=True)
class SamplingStrategy:
    """Greedy or random decoding, as each row's request asks."""

    sampler: Sampler
    forces_tokens: bool = False
    beams = 1
    can_stream = True

    @property
    def end_ids(self) -> list[int]:
        return self.sampler.end_ids

    def trailing_steps(self, extra_length: int) -> int:
        return 0

    def start(self, runner: Runner, variables: PyTree, inputs: RowInputs, steps: int) -> SamplerState:
        return self.start_from(runner.start(variables, inputs.tokens, inputs.lengths, self.beams, steps), inputs, steps)

    def start_from(self, started: Started, inputs: RowInputs, steps: int) -> SamplerState:
        def state_from(logits: Array) -> SamplerState:
            return self.sampler.start(logits, started.cache, steps, inputs.limits, inputs.sampling, inputs.key_data)

        if started.start_tokens is None:
            assert started.logits is not None
            state = state_from(started.logits)
            prompt = right_aligned(inputs.tokens, inputs.lengths)
        else:  # the first step reads the start token in place of a drawn one
            state = state_from(jnp.zeros((len(inputs.tokens), self.sampler.vocab_size)))
            state = state._replace(start_tokens=started.start_tokens, lengths=state.lengths - 1)
            prompt = started.start_tokens[:, None]
        return state._replace(prompt=prompt if self.sampler.constraints else None, forced=inputs.forced)

    def extend(self, runner: Runner, variables: PyTree, state: SamplerState) -> SamplerState:
        return self.sampler.extend(functools.partial(runner.step, variables), state)

    def shorten(self, state: SamplerState, steps: int) -> SamplerState:
        return state._replace(
            tokens=state.tokens[:, :steps], log_probs=state.log_probs[:, :steps], forced=_first(state.forced, steps)
        )

    def results(self, state: SamplerState) -> RowResults:
        return RowResults(
            done=state.done,
            failed=state.failed,
            steps=state.lengths,
            tokens=state.tokens,
            lengths=jnp.maximum(state.lengths, 0),
            log_probs=state.log_probs,
        )


def _first(forced: Int[Array, "rows steps"] | None, steps: int) -> Int[Array, "rows fewer_steps"] | None:
    return None if forced is None else forced[:, :steps]
