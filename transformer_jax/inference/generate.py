"""From prompts to their continuations."""

import collections
import dataclasses
import numbers
import zlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from transformer_jax.decoding.constraints import Constraints
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Engine, Request, Update
from transformer_jax.engine.strategies import SamplingStrategy
from transformer_jax.errors import InputError
from transformer_jax.inference import prompts, stop_strings
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import Output
from transformer_jax.tasks import Task
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.base import Tokenizer

DEFAULT_TOKENS = 128
TRANSFORMERS_TOP_K = 50  # what a model that asks for sampling gets there, unless it names another
STEPS_BETWEEN_LOOKS = 8  # at a batch of texts, for their stop strings
PARTIAL_CHARACTER = "\ufffd"  # what a character decodes to while it waits for its other bytes

ModelSettings = dict[str, Any]  # an imported model's generation_config.json


class Ending(NamedTuple):
    """What ends a text, besides its length."""

    end_ids: tuple[int, ...]
    stop_strings: tuple[str, ...] = ()
    is_reply: bool = False  # whether it is a turn of a conversation, and so a text of its own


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
    task.warn_unknown([prompt if isinstance(prompt, str) else "" for prompt in given], where)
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


def generate(model: DeviceModel, tokenizer: Tokenizer, requests: Sequence[Request], ending: Ending) -> list[Output]:
    """The continuation of each request, in order."""
    if not requests:
        return []
    engine = _new_engine(model, tokenizer, requests, ending)
    is_watched = bool(ending.stop_strings)
    texts = {
        engine.submit(request._replace(stream=is_watched)): _Continuation(tokenizer, request.tokens, ending)
        for request in requests
    }
    for update in engine.run(max_steps=STEPS_BETWEEN_LOOKS if is_watched else None):
        text = texts[update.request_id]
        if not text.output.finish_reason:
            text.add(update)
            if text.output.finish_reason == "stop_string":
                engine.cancel(update.request_id)
    return [text.output for text in texts.values()]


def stream(model: DeviceModel, tokenizer: Tokenizer, request: Request, ending: Ending) -> Generator[Output, None, None]:
    """The continuation of one request, in parts as they come. The last has the finish reason, and may have no text."""
    engine = _new_engine(model, tokenizer, [request], ending)
    request_id = engine.submit(request._replace(stream=True))
    text = _Continuation(tokenizer, request.tokens, ending)
    shown = 0  # characters
    for update in engine.run(max_steps=1):
        text.add(update)
        output = text.output
        if output.finish_reason:
            break
        if len(output.text) > shown:
            try:
                yield Output(output.text[shown:], None)
            except GeneratorExit:  # the reader wants no more
                _stop(engine, request_id)
                raise
            shown = len(output.text)
    _stop(engine, request_id)
    yield Output(output.text[shown:], output.finish_reason)


def _stop(engine: Engine, request_id: int) -> None:
    """Ends a request in good order, so that a conversation keeps its KV cache."""
    engine.cancel(request_id)
    engine.step()


class _Continuation:
    """The text of a request's new tokens, as far as no later token can take it back."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], ending: Ending) -> None:
        self.output = Output("", None)
        self._tokenizer = tokenizer
        self._stop_strings = ending.stop_strings
        self._tokens: list[int] = []
        self._prompt = () if ending.is_reply else prompt
        # Outside a chat, an end token other than the usual one may be text, such as a full stop.
        self._hidden_ids = ending.end_ids if ending.is_reply else (tokenizer.end_id,)

    def add(self, update: Update) -> None:
        self._tokens += [token for token in update.tokens if token not in self._hidden_ids]
        text = self._decoded()
        if not update.finish_reason:
            text = text.rstrip(PARTIAL_CHARACTER)
        if (stop := stop_strings.find(text, self._stop_strings)) is not None:
            self.output = Output(text[:stop], "stop_string")
        elif update.finish_reason:
            self.output = Output(text, update.finish_reason)
        else:
            self.output = Output(text[: stop_strings.settled_length(text, self._stop_strings)], None)

    def _decoded(self) -> str:
        """The new tokens are decoded after the prompt, as some tokenizers drop a text's first space."""
        before, whole = self._tokenizer.decode([self._prompt, [*self._prompt, *self._tokens]])
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode([self._tokens])[0]


def _new_engine(model: DeviceModel, tokenizer: Tokenizer, requests: Sequence[Request], ending: Ending) -> Engine:
    """An engine that suits these requests, which are not yet submitted."""
    sampler = Sampler(
        end_id=tokenizer.end_id,
        other_end_ids=frozenset(ending.end_ids) - {tokenizer.end_id},
        banned_ids=tokenizer.suppressed_ids,
        vocab_size=tokenizer.vocab_size,
        constraints=_constraints(tokenizer.generation),
    )
    length = max(len(request.tokens) + request.max_tokens for request in requests)
    if ending.is_reply:
        return model.new_conversation_engine(SamplingStrategy(sampler), length)
    return model.new_engine(SamplingStrategy(sampler), start_token=None, length=length)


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
