"""From prompts to their continuations."""

import collections
import numbers
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from transformer_jax.decoding.constraints import Constraints
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Engine, Request
from transformer_jax.engine.strategies import SamplingStrategy
from transformer_jax.errors import InputError
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import Output
from transformer_jax.tasks import Task
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.base import Tokenizer

DEFAULT_TOKENS = 128
TRANSFORMERS_TOP_K = 50  # what a model that asks for sampling gets there, unless it names another
PARTIAL_CHARACTER = "\ufffd"  # what a character decodes to while it waits for its other bytes

ModelSettings = dict[str, Any]  # an imported model's generation_config.json


def requests_for(
    task: Task,
    texts: Sequence[str],
    max_tokens: int | None,
    sampling: Sampling,
    seed: int,
    where: Where,
    repeats: collections.Counter[int],
) -> list[Request]:
    """A request for each prompt. What is None in `sampling` is left to the model. Bad input is refused here."""
    settings = task.tokenizer.generation
    sampling = _with_model_defaults(sampling, settings).checked()
    if max_tokens is not None and not _is_whole_number(max_tokens, 1, task.max_length):
        raise InputError(f"max_tokens must be from 1 to {task.max_length - 1} for this model, not {max_tokens}")
    if not _is_whole_number(seed, 0, 2**32):
        raise InputError(f"the seed must be from 0 to 2**32 - 1, not {seed}")

    note = f" (with {max_tokens} new tokens to come)" if max_tokens else ""
    prompts = task.prompts(texts, lambda index: where(index) + note, new_tokens=max_tokens or 1)
    task.warn_unknown(texts, where)
    return [
        Request(
            tokens=prompt.tokens,
            max_tokens=int(max_tokens or _default_max_tokens(len(prompt.tokens), settings)),
            sampling=sampling,
            seed=_request_seed(text, int(seed), repeats),
        )
        for text, prompt in zip(texts, prompts, strict=True)
    ]


def generate(model: DeviceModel, tokenizer: Tokenizer, requests: Sequence[Request]) -> list[Output]:
    """The continuation of each request, in order."""
    if not requests:
        return []
    engine = _new_engine(model, tokenizer, requests)
    for request in requests:
        engine.submit(request)
    updates = sorted(engine.run(), key=lambda update: update.request_id)
    return [
        Output(_continuation(tokenizer, request.tokens, update.tokens), update.finish_reason)
        for request, update in zip(requests, updates, strict=True)
    ]


def stream(model: DeviceModel, tokenizer: Tokenizer, request: Request) -> Iterator[Output]:
    """The continuation of one request, in parts as they come. The last has the finish reason, and may have no text."""
    engine = _new_engine(model, tokenizer, [request])
    engine.submit(request._replace(stream=True))
    tokens: list[int] = []
    shown = 0  # characters
    for update in engine.run(max_steps=1):
        tokens += update.tokens
        text = _continuation(tokenizer, request.tokens, tokens)
        if not update.finish_reason:
            text = text.rstrip(PARTIAL_CHARACTER)
        if update.finish_reason or len(text) > shown:
            yield Output(text[shown:], update.finish_reason)
            shown = len(text)


def _new_engine(model: DeviceModel, tokenizer: Tokenizer, requests: Sequence[Request]) -> Engine:
    """An engine that suits these requests, which are not yet submitted."""
    sampler = Sampler(
        end_id=tokenizer.end_id,
        other_end_ids=frozenset(tokenizer.end_ids) - {tokenizer.end_id},
        banned_ids=tokenizer.suppressed_ids,
        vocab_size=tokenizer.vocab_size,
        constraints=_constraints(tokenizer.generation),
    )
    length = max(len(request.tokens) + request.max_tokens for request in requests)
    return model.new_engine(SamplingStrategy(sampler), start_token=None, length=length)


def _continuation(tokenizer: Tokenizer, prompt: Sequence[int], new_tokens: Sequence[int]) -> str:
    """The text of the new tokens. They are decoded after the prompt, as some tokenizers drop a text's first space."""
    new_tokens = [token for token in new_tokens if token != tokenizer.end_id]  # another end token may be a full stop
    before, whole = tokenizer.decode([prompt, [*prompt, *new_tokens]])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode([new_tokens])[0]


def _is_whole_number(value: Any, start: int, stop: int) -> bool:
    return isinstance(value, numbers.Integral) and start <= int(value) < stop


def _request_seed(text: str, seed: int, repeats: collections.Counter[int]) -> int:
    """A seed from the prompt, not its place, so that its neighbours change nothing. A repeat gets a new one."""
    digest = zlib.crc32(text.encode())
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


def _constraints(settings: ModelSettings) -> Constraints | None:
    """The constraints that a model's settings ask for, if any."""
    constraints = Constraints(
        repetition_penalty=settings.get("repetition_penalty", 1.0),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
        min_length=settings.get("min_length", 0),
        min_new_tokens=settings.get("min_new_tokens"),
        forced_bos_token_id=settings.get("forced_bos_token_id"),
        begin_suppress_tokens=tuple(settings.get("begin_suppress_tokens", ())),
        bad_words=tuple(tuple(word) for word in settings.get("bad_words_ids", ()) if len(word) > 1),
    )
    return None if constraints == Constraints() else constraints
