"""How a translator looks for its output: from its settings to an engine's requests and strategy."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.decoding.beam import MAX_BEAMS, BeamSearch, TransformersRules
from transformer_jax.decoding.constraints import Constraints
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Engine, Request, Update
from transformer_jax.engine.fixed import FixedEngine
from transformer_jax.engine.strategies import BeamStrategy, SamplingStrategy
from transformer_jax.errors import InputError
from transformer_jax.field_types import Count, Seed, accepts, describe
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.checks import checked_text
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.generate import request_seed, token_bans
from transformer_jax.inference.search_options import SearchOptions, chosen, decode_with, sampling_of
from transformer_jax.tasks import Prompt, Translation

STAND_IN_TOKEN = 0


@dataclasses.dataclass(frozen=True)
class Search:
    """A model's `decode` settings with a caller's options, checked."""

    decode: DecodeConfig
    n_best: int = 1
    sampling: Sampling | None = None  # None for beam search
    seed: int = 0
    target_prefix: str = ""
    split_sentences: bool | None = None  # if the caller said
    skip_bad_lines: bool = False

    @classmethod
    def of(cls, decode: DecodeConfig, beams: int | None, options: SearchOptions, n_best: int = 1) -> Self:
        """The search that a caller asks for. An option that is wrong, or would have no effect, is refused."""
        given = chosen(options)
        if beams is not None:
            given["beams"] = beams
        if not accepts(Count, n_best) or n_best > MAX_BEAMS:
            raise InputError(f"n_best must be a whole number from 1 to {MAX_BEAMS}, not {n_best!r}")
        seed = given.get("seed", 0)
        if not accepts(Seed, seed):
            raise InputError(f"seed must be {describe(Seed)}, not {seed!r}")
        return cls(
            decode=decode_with(decode, given, n_best),
            n_best=int(n_best),
            sampling=sampling_of(given, n_best),
            seed=int(seed),
            target_prefix=checked_text(given.get("target_prefix", ""), "the target prefix").strip(),
            split_sentences=given.get("split_sentences"),
            skip_bad_lines="skip_bad_lines" in given,
        )

    def run(
        self,
        model: DeviceModel,
        task: Translation,
        prompts: Sequence[Prompt],
        continues_line: Sequence[bool] = (),
        capacity: Capacity | None = None,
    ) -> list[Update]:
        """The output for each source, in order. One that `continues_line` does not get the target prefix.

        `capacity` is that of a model that has been warmed up.
        """
        if not prompts:
            return []
        requests = self._requests(task, prompts, continues_line)
        length = max(request.max_tokens for request in requests)
        engine: Engine
        if capacity and capacity.holds(max(length, *(len(prompt.tokens) for prompt in prompts))):
            engine = self.fixed_engine(model, task, prompts[0], capacity)
            requests = list(map(_with_language, requests, prompts))
        else:
            engine = model.new_engine(self._strategy(task, prompts[0]), prompts[0].start_token, length)
        for request in requests:
            engine.submit(request)
        updates = sorted(engine.run(), key=lambda update: update.request_id)
        return [self._outcome(task, request, update) for request, update in zip(requests, updates, strict=True)]

    def fixed_engine(self, model: DeviceModel, task: Translation, prompt: Prompt, capacity: Capacity) -> FixedEngine:
        """An engine for sources such as this one, into any language."""
        if prompt.forced_token is None:
            return capacity.new_engine(model, self._strategy(task, prompt), task.start_token)
        # Each request forces its own first token, so the strategy has the same stand-in for all.
        strategy = self._strategy(task, prompt._replace(forced_token=STAND_IN_TOKEN), forces_first=False)
        return capacity.new_engine(model, dataclasses.replace(strategy, forces_tokens=True), task.start_token)

    def fixed_requests(
        self, task: Translation, prompts: Sequence[Prompt], continues_line: Sequence[bool]
    ) -> list[Request]:
        """The requests for a `fixed_engine`. The arguments are those of `run`."""
        return list(map(_with_language, self._requests(task, prompts, continues_line), prompts))

    def _outcome(self, task: Translation, request: Request, update: Update) -> Update:
        """A request's last update. An output whose end token was forced has been cut off all the same."""
        has_all_tokens = update.finish_reason == "end_token" and len(update.tokens) == request.max_tokens
        return update._replace(finish_reason="length_limit") if has_all_tokens and self._forces_end(task) else update

    def length_limit(self, task: Translation, prompt: Prompt) -> int:
        """The most tokens that the model may choose for a source, if it gets no target prefix."""
        limit = min(self._request(task, prompt, "").max_tokens, task.max_length)
        return max(limit - 1, 1) if self._forces_end(task) else limit

    def _requests(self, task: Translation, prompts: Sequence[Prompt], continues_line: Sequence[bool]) -> list[Request]:
        later_sentences = continues_line or [False] * len(prompts)
        return [
            self._request(task, prompt, "" if is_later else self.target_prefix)
            for prompt, is_later in zip(prompts, later_sentences, strict=True)
        ]

    def _request(self, task: Translation, prompt: Prompt, target_prefix: str) -> Request:
        decode = self.decode
        forced = [] if prompt.forced_token is None or not self.sampling else [prompt.forced_token]
        limit = max(len(prompt.tokens), decode.min_tokens) + decode.extra_length
        longest = min(decode.max_tokens or task.max_length, task.max_length)
        if target_prefix:
            forced = task.output_start(prompt, target_prefix)
            _check_target_prefix(task, forced, longest)
            limit += len(forced)
        if decode.max_tokens or self._forces_end(task):
            limit = min(limit, longest)
        if not self.sampling:
            return Request(prompt.tokens, limit, forced=forced)
        seed = request_seed(prompt.tokens, self.seed, collections.Counter())
        return Request(prompt.tokens, limit, self.sampling, seed, forced=forced)

    def _strategy(
        self, task: Translation, prompt: Prompt, forces_first: bool = True
    ) -> BeamStrategy | SamplingStrategy:
        decode = self.decode
        tokenizer = task.tokenizer
        vocabulary: dict[str, Any] = {
            "end_id": tokenizer.end_id,
            "other_end_ids": frozenset(prompt.end_ids) - {tokenizer.end_id},
            "banned_ids": tokenizer.banned_ids,
            "vocab_size": tokenizer.vocab_size,
        }
        constraints = dataclasses.replace(
            token_bans(tokenizer.generation),
            repetition_penalty=decode.repetition_penalty,
            no_repeat_ngram_size=decode.no_repeat_ngram_size,
        )
        if constraints.begin_suppress_tokens:  # they are banned after the forced token
            constraints = dataclasses.replace(constraints, forced_bos_token_id=prompt.forced_token)

        if self.sampling:
            sampler = Sampler(
                **vocabulary, constraints=dataclasses.replace(constraints, min_new_tokens=decode.min_tokens)
            )
            return SamplingStrategy(sampler, forces_tokens=bool(self.target_prefix) or prompt.forced_token is not None)

        rules = None
        if decode.length_penalty is not None:
            rules = TransformersRules(
                decode.length_penalty, decode.early_stopping, self._forces_end(task), task.vocab_size
            )
        beam_search = BeamSearch(
            **vocabulary,
            beams=decode.beams,
            alpha=decode.alpha,
            lookahead=decode.lookahead,
            min_length=decode.min_tokens,
            n_best=self.n_best,
            spare=self.n_best if self.n_best > 1 else 0,  # to replace hypotheses that spell the same text
            forced_first_id=prompt.forced_token if forces_first else None,
            constraints=None if constraints == Constraints() else constraints,
            rules=rules,
        )
        return BeamStrategy(beam_search, forces_tokens=bool(self.target_prefix))

    def _forces_end(self, task: Translation) -> bool:
        if self.sampling or self.decode.length_penalty is None:
            return False
        return task.tokenizer.generation.get("forced_eos_token_id") in (task.tokenizer.end_id, [task.tokenizer.end_id])


def _with_language(request: Request, prompt: Prompt) -> Request:
    """The request with the tokens that name its target language, which are otherwise compiled in."""
    first = [] if prompt.forced_token is None else [prompt.forced_token]
    return request._replace(start_token=prompt.start_token, forced=request.forced or first)


def _check_target_prefix(task: Translation, tokens: Sequence[int], longest: int) -> None:
    if task.tokenizer.unknown_id in tokens:
        raise InputError("the target prefix has a character that is unknown to the model's tokenizer")
    if len(tokens) >= longest:
        raise InputError(f"the target prefix has {len(tokens):,} tokens, but a translation may have only {longest:,}")
