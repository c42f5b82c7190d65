"""A language model's routes: OpenAI's /v1/completions and /v1/chat/completions."""

import asyncio
import collections
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence

from transformer_jax.engine import Engine, Request
from transformer_jax.inference import chat, generate, stop_strings
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.continuation import Ending
from transformer_jax.inference.model import Model
from transformer_jax.inference.prompts import TextOrIds, checked_prompts
from transformer_jax.server import fields
from transformer_jax.server.choices import Choices, Part
from transformer_jax.server.dispatcher import Call
from transformer_jax.server.endpoint import Answer, Handler, Json
from transformer_jax.server.errors import ApiError
from transformer_jax.server.log_probs import CompletionLogProbs, TokenNames, chat_log_probs
from transformer_jax.server.service import Service
from transformer_jax.tasks import LanguageModel

MOST_SCORED_TOKENS = 2**18  # in one request. Each takes up to a few kB of memory until the reply is sent


class Completions(Service):
    """Continues prompts as `Model.generate` does, and replies as `Model.chat` does."""

    def __init__(self, model: Model, name: str, capacity: Capacity) -> None:
        super().__init__(model, name, capacity)
        self._task = self.within_context(model.require(LanguageModel, "generating"))
        self._names = TokenNames(model.tokenizer)

    @property
    def routes(self) -> dict[str, Handler]:
        return {"/v1/completions": self.complete, "/v1/chat/completions": self.chat}

    def new_engine(self) -> Engine:
        with self.model.computing() as on_device:
            return generate.fixed_engine(on_device, self.model.tokenizer, self.capacity)

    async def complete(self, body: Json, call: Call) -> Answer:
        asked = fields.Completion.of(body)
        self.check_name(asked.model)
        call.reserve(len(asked.prompt) * asked.n)
        tokenizer = self.model.tokenizer
        ending = Ending(tokenizer.end_ids, stop_strings.checked(asked.stop))
        requests, writers = await asyncio.to_thread(self._completion_requests, asked)
        choices = Choices(call, tokenizer, requests, ending, is_empty=asked.max_tokens == 0)
        reply = _Reply("cmpl", self.name, asked, requests, choices)

        def choice(part: Part) -> Json:
            return writers[part.choice](part)

        if asked.stream:
            return reply.events("text_completion", (choice(part) async for part in choices.parts()))
        return await reply.whole("text_completion", choice)

    async def chat(self, body: Json, call: Call) -> Answer:
        asked = fields.Chat.of(body)
        self.check_name(asked.model)
        call.reserve(asked.n)
        requests, ending = await asyncio.to_thread(self._chat_requests, asked)
        choices = Choices(call, self.model.tokenizer, requests, ending)
        reply = _Reply("chatcmpl", self.name, asked, requests, choices)

        def choice(part: Part, **content: Json) -> Json:
            scored = [token for token in part.scored if token.token not in ending.end_ids]
            log_probs = chat_log_probs(self._names, scored) if asked.logprobs else None
            return {"index": part.choice, **content, "logprobs": log_probs, "finish_reason": part.finish_reason}

        def message(part: Part) -> Json:
            return choice(part, message={"role": "assistant", "content": part.text, "refusal": None})

        async def deltas() -> AsyncIterator[Json]:
            for index in range(asked.n):
                yield choice(Part(index, ""), delta={"role": "assistant", "content": ""})
            async for part in choices.parts():
                if part.text or part.scored or part.finish_reason:
                    yield choice(part, delta={"content": part.text} if part.text else {})

        if asked.stream:
            return reply.events("chat.completion.chunk", deltas())
        return await reply.whole("chat.completion", message)

    def _completion_requests(self, asked: fields.Completion) -> tuple[list[Request], list["_CompletionWriter"]]:
        """For each prompt, `n` requests in a row, and what writes the choice of each."""

        def where(index: int) -> str:
            return f"prompt {index + 1}"

        prompts = checked_prompts(asked.prompt, where)
        max_tokens = max(asked.max_tokens, 1)
        framed = generate.requests_for(
            self._task, prompts, max_tokens, asked.sampling, asked.seed, where, collections.Counter()
        )
        scores_prompt = asked.echo and asked.logprobs is not None
        requests = []
        writers = []
        repeats = collections.Counter[int]()
        for prompt, request in zip(prompts, framed, strict=True):
            request = request._replace(top_tokens=asked.logprobs, scores_prompt=scores_prompt)
            [text] = [prompt] if isinstance(prompt, str) else self.model.tokenizer.decode([prompt])
            requests += _draws(request, prompt, asked, repeats)
            writers += [_CompletionWriter(asked, self._names, text, request.tokens[0]) for _ in range(asked.n)]
        _check_scored_tokens(requests)
        return requests, writers

    def _chat_requests(self, asked: fields.Chat) -> tuple[list[Request], Ending]:
        if asked.top_logprobs is not None and not asked.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if len({asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ: give only one", "max_tokens")
        max_tokens = asked.max_completion_tokens or asked.max_tokens
        if max_tokens:  # clients ask for thousands to mean no limit, and a reply ends at the context's end anyway
            max_tokens = min(max_tokens, self._task.max_length - 1)
        messages = [
            message | {"role": "system"} if message.get("role") == "developer" else message
            for message in asked.messages
        ]
        try:
            request, ending = chat.request_for(self._task, messages, max_tokens, asked.sampling, asked.seed, asked.stop)
        except chat.ContextFullError as error:
            raise ApiError(400, str(error), "messages", "context_length_exceeded") from None

        request = request._replace(top_tokens=(asked.top_logprobs or 0) if asked.logprobs else None)
        requests = _draws(request, request.tokens, asked, collections.Counter())
        _check_scored_tokens(requests)
        return requests, ending


def _check_scored_tokens(requests: Sequence[Request]) -> None:
    """Refuses requests that ask for too many log-probabilities together."""
    scored = [request for request in requests if request.top_tokens is not None]
    tokens = sum(request.max_tokens for request in scored)
    tokens += sum(len(request.tokens) for request in scored if request.scores_prompt)
    if tokens > MOST_SCORED_TOKENS:
        message = f"this asks for logprobs of up to {tokens:,} tokens, and a request may have {MOST_SCORED_TOKENS:,}"
        raise ApiError(400, message, "logprobs")


def _draws(
    request: Request, prompt: TextOrIds, asked: fields.Generation, repeats: collections.Counter[int]
) -> list[Request]:
    """The request `n` times, with the seeds that `generate` gives a prompt that comes so often."""
    return [request._replace(seed=generate.request_seed(prompt, asked.seed, repeats)) for _ in range(asked.n)]


class _CompletionWriter:
    """Writes the parts of one choice of a completion, in order. Under `echo`, the first has the prompt before it."""

    def __init__(self, asked: fields.Completion, names: TokenNames, prompt_text: str, first_token: int) -> None:
        self._prompt_text = prompt_text
        self._first_token = first_token
        self._log_probs = None if asked.logprobs is None else CompletionLogProbs(names, self._prompt_text)
        self._must_echo = asked.echo

    def __call__(self, part: Part) -> Json:
        echoes = self._must_echo
        self._must_echo = False
        text = self._prompt_text + part.text if echoes else part.text
        log_probs = None
        if self._log_probs:
            of_prompt = self._log_probs.of_prompt(self._first_token, part.scored_prompt) if echoes else {}
            of_output = self._log_probs.of_output(part.scored)
            log_probs = {name: of_prompt.get(name, []) + column for name, column in of_output.items()}
        return {"index": part.choice, "text": text, "logprobs": log_probs, "finish_reason": part.finish_reason}


class _Reply:
    """What goes around the choices of a reply, or around each of its events."""

    def __init__(
        self, id_prefix: str, model: str, asked: fields.Generation, requests: Sequence[Request], choices: Choices
    ) -> None:
        self._head = {"id": f"{id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._streams_usage = asked.streams_usage
        self._prompt_tokens = sum(len(request.tokens) for request in requests[:: asked.n])
        self._choices = choices

    async def whole(self, kind: str, choice: Callable[[Part], Json]) -> Json:
        parts = await self._choices.whole()
        # Naming the likeliest tokens of many long choices would hold up the event loop, and so the engine.
        return self._with_usage(kind, await asyncio.to_thread(list, map(choice, parts)))

    async def events(self, kind: str, choices: AsyncIterator[Json]) -> AsyncIterator[Json]:
        no_usage_yet = {"usage": None} if self._streams_usage else {}
        async for choice in choices:
            yield self._head | {"object": kind, "choices": [choice]} | no_usage_yet
        if self._streams_usage:
            yield self._with_usage(kind, [])

    def _with_usage(self, kind: str, choices: list[Json]) -> Json:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._choices.tokens,
            "total_tokens": self._prompt_tokens + self._choices.tokens,
        }
        return self._head | {"object": kind, "choices": choices, "usage": usage}
