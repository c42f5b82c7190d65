"""From prompts to their continuations."""

import collections
import dataclasses
import numbers
import zlib
from collections.abc import Generator, Sequence
from typing import Any

from transformer_jax.decoding.constraints import Constraints
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Engine, Request
from transformer_jax.engine.fixed import FixedEngine
from transformer_jax.engine.strategies import SamplingStrategy
from transformer_jax.errors import InputError
from transformer_jax.inference import prompts
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.continuation import Continuation, Ending
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import Output
from transformer_jax.tasks import Task
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.base import Tokenizer

DEFAULT_TOKENS = 128
TRANSFORMERS_TOP_K = 50  # what a model that asks for sampling gets there, unless it names another
STEPS_BETWEEN_LOOKS = 8  # at a batch of texts, for their stop strings

ModelSettings = dict[str, Any]  # an imported model's generation_config.json


def requests_for(
    task: Task,
    given: Sequence[prompts.TextOrIds],
    max_tokens: int | None,
    sampling: Sampling,
    seed: int,
    where: Where,
    repeats: collections.Counter[int],
    special_tokens: bool = False,
) -> list[Request]:
    """A request for each prompt. What is None in `sampling` is left to the model. Bad input is refused here."""
    sampling = checked_settings(task, max_tokens, sampling, seed)
    note = f" (with {max_tokens} new tokens to come)" if max_tokens else ""
    encoded = prompts.encode(task, given, lambda index: where(index) + note, max_tokens or 1, special_tokens)
    return [
        Request(
            tokens=tokens,
            max_tokens=int(max_tokens or _default_max_tokens(len(tokens), task.tokenizer.generation)),
            sampling=sampling,
            seed=request_seed(prompt, int(seed), repeats),
        )
        for prompt, tokens in zip(given, encoded, strict=True)
    ]


def checked_settings(task: Task, max_tokens: int | None, sampling: Sampling, seed: int) -> Sampling:
    """Checks what the user has set, and returns the sampling settings with the model's for those that are None."""
    sampling = _with_model_defaults(sampling, task.tokenizer.generation).checked()
    if max_tokens is not None and not _is_whole_number(max_tokens, 1, task.max_length):
        raise InputError(f"max_tokens must be from 1 to {task.max_length - 1} for this model, not {max_tokens}")
    if not _is_whole_number(seed, 0, 2**32):
        raise InputError(f"the seed must be from 0 to 2**32 - 1, not {seed}")
    return sampling


def generate(
    model: DeviceModel,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    ending: Ending,
    capacity: Capacity | None = None,
) -> list[Output]:
    """The continuation of each request, in order. `capacity` is that of a model that has been warmed up."""
    if not requests:
        return []
    engine = _new_engine(model, tokenizer, requests, ending, capacity)
    is_watched = bool(ending.stop_strings) or not set(ending.end_ids) <= set(engine.end_ids)
    texts = {
        engine.submit(request._replace(stream=is_watched)): Continuation(tokenizer, request.tokens, ending)
        for request in requests
    }
    for update in engine.run(max_steps=STEPS_BETWEEN_LOOKS if is_watched else None):
        text = texts[update.request_id]
        if not text.output.finish_reason:
            text.add(update)
            if text.output.finish_reason and not update.finish_reason:
                engine.cancel(update.request_id)
    return [text.output for text in texts.values()]


def stream(
    model: DeviceModel, tokenizer: Tokenizer, request: Request, ending: Ending, capacity: Capacity | None = None
) -> Generator[Output, None, None]:
    """The continuation of one request, in parts as they come. The last has the finish reason, and may have no text."""
    engine = _new_engine(model, tokenizer, [request], ending, capacity)
    request_id = engine.submit(request._replace(stream=True))
    text = Continuation(tokenizer, request.tokens, ending)
    for update in engine.run(max_steps=1):
        text.add(update)
        if text.output.finish_reason:
            break
        if new := text.take_new_text():
            try:
                yield Output(new, None)
            except GeneratorExit:  # the reader wants no more
                _stop(engine, request_id)
                raise
    _stop(engine, request_id)
    yield Output(text.take_new_text(), text.output.finish_reason)


def _stop(engine: Engine, request_id: int) -> None:
    """Ends a request in good order, so that a conversation keeps its KV cache."""
    engine.cancel(request_id)
    engine.step()


def fixed_engine(model: DeviceModel, tokenizer: Tokenizer, capacity: Capacity) -> FixedEngine:
    """One engine for prompts and chats alike. A chat's own end tokens are left to its `Continuation`."""
    return capacity.new_engine(model, _strategy(tokenizer, tokenizer.end_ids), start_token=None)


def _new_engine(
    model: DeviceModel, tokenizer: Tokenizer, requests: Sequence[Request], ending: Ending, capacity: Capacity | None
) -> Engine:
    """An engine that suits these requests, which are not yet submitted."""
    length = max(len(request.tokens) + request.max_tokens for request in requests)
    if capacity and capacity.holds(length):
        return fixed_engine(model, tokenizer, capacity)
    strategy = _strategy(tokenizer, ending.end_ids)
    if ending.is_reply:
        return model.new_conversation_engine(strategy, length)
    return model.new_engine(strategy, start_token=None, length=length)


def _strategy(tokenizer: Tokenizer, end_ids: Sequence[int]) -> SamplingStrategy:
    sampler = Sampler(
        end_id=tokenizer.end_id,
        other_end_ids=frozenset(end_ids) - {tokenizer.end_id},
        banned_ids=tokenizer.suppressed_ids,
        vocab_size=tokenizer.vocab_size,
        constraints=_constraints(tokenizer.generation),
    )
    return SamplingStrategy(sampler)


def _is_whole_number(value: Any, start: int, stop: int) -> bool:
    return isinstance(value, numbers.Integral) and start <= int(value) < stop


def request_seed(prompt: prompts.TextOrIds, seed: int, repeats: collections.Counter[int]) -> int:
    """A seed from the prompt, not its place, so that its neighbours change nothing. A repeat gets a new one."""
    digest = zlib.crc32(str(prompt).encode())
    prompt_seed = (digest + repeats[digest]) % 2**32
    repeats[digest] += 1
    return seed * 2**32 + prompt_seed


def _with_model_defaults(asked: Sampling, settings: ModelSettings) -> Sampling:
    """The user's sampling settings, with the model's for those that are None."""
    defaults = Sampling(
        temperature=settings.get("temperature"),
        top_k=settings.get("top_k", TRANSFORMERS_TOP_K if settings.get("do_sample") else None),
        top_p=settings.get("top_p"),
    )
    chosen = {name: value for name, value in asked._asdict().items() if value is not None}
    if settings.get("do_sample") is False and not chosen:
        return defaults._replace(temperature=0.0)
    return defaults._replace(**chosen)


def _default_max_tokens(prompt_length: int, settings: ModelSettings) -> int:
    room = settings.get("max_length", 0) - prompt_length  # that setting counts the prompt too
    return settings.get("max_new_tokens") or (room if room > 0 else DEFAULT_TOKENS)


def token_bans(settings: ModelSettings) -> Constraints:
    """The constraints that ban tokens in certain places, as a model's settings ask."""
    return Constraints(
        begin_suppress_tokens=tuple(settings.get("begin_suppress_tokens", ())),
        bad_words=tuple(tuple(word) for word in settings.get("bad_words_ids", ()) if len(word) > 1),
    )


def _constraints(settings: ModelSettings) -> Constraints | None:
    """The constraints that a model's settings ask for, if any."""
    constraints = dataclasses.replace(
        token_bans(settings),
        repetition_penalty=settings.get("repetition_penalty", 1.0),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
        min_length=settings.get("min_length", 0),
        min_new_tokens=settings.get("min_new_tokens"),
        forced_bos_token_id=settings.get("forced_bos_token_id"),
    )
    return None if constraints == Constraints() else constraints
