"""The texts of a completion or a chat, in parts as their tokens come."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Literal, NamedTuple

from transformer_jax.engine import Request, ScoredToken, Update
from transformer_jax.inference.continuation import Continuation, Ending
from transformer_jax.server.dispatcher import Call
from transformer_jax.tokenizers.base import Tokenizer


class Part(NamedTuple):
    """What is new in one choice."""

    choice: int
    text: str
    scored: Sequence[ScoredToken] = ()
    scored_prompt: Sequence[ScoredToken] = ()  # only in its first part
    finish_reason: Literal["stop", "length"] | None = None  # only in its last


class Choices:
    """Some requests in the queue, and what comes of them.

    Args:
        call: The call that they are submitted to.
        tokenizer: The model's.
        requests: One for each choice.
        ending: What ends each.
        is_empty: Whether no tokens are wanted. The engine needs to draw one all the same, which is then dropped.
    """

    def __init__(
        self, call: Call, tokenizer: Tokenizer, requests: Sequence[Request], ending: Ending, is_empty: bool = False
    ) -> None:
        self._call = call
        self._is_empty = is_empty
        self._has_stop_strings = bool(ending.stop_strings)
        call.submit([request._replace(stream=True) for request in requests])
        self._texts = [Continuation(tokenizer, request.tokens, ending) for request in requests]
        self._unfinished = set(range(len(requests)))

    @property
    def tokens(self) -> int:
        """How many there are so far, in all the choices."""
        return sum(text.token_count for text in self._texts)

    async def parts(self) -> AsyncIterator[Part]:
        """The parts of all the choices, as they come."""
        while self._unfinished:
            index, update = await self._call.next_update()
            if index not in self._unfinished:  # it took more steps before its row was freed
                continue
            part = self._part(index, update)
            if part.finish_reason:
                self._unfinished.remove(index)
                self._call.stop(index)
            yield part

    async def whole(self) -> list[Part]:
        """Each choice as a single part, in order."""
        by_choice: list[list[Part]] = [[] for _ in self._texts]
        async for part in self.parts():
            by_choice[part.choice].append(part)
        return [
            Part(
                choice=index,
                text=self._texts[index].output.text,
                scored=[token for part in parts for token in part.scored],
                scored_prompt=parts[0].scored_prompt,
                finish_reason=parts[-1].finish_reason,
            )
            for index, parts in enumerate(by_choice)
        ]

    def _part(self, index: int, update: Update) -> Part:
        if self._is_empty:
            return Part(index, "", (), update.scored_prompt, "length" if update.finish_reason else None)
        continuation = self._texts[index]
        # One addition is quicker. But the tokens that came with a stop string's last must not be counted.
        for addition in _token_by_token(update) if self._has_stop_strings else [update]:
            continuation.add(addition)
            if continuation.output.finish_reason:
                break
        text = continuation.take_new_text()
        reason = continuation.output.finish_reason
        finish_reason: Literal["stop", "length"] = "length" if reason == "length_limit" else "stop"
        return Part(index, text, update.scored, update.scored_prompt, finish_reason if reason else None)


def _token_by_token(update: Update) -> Iterator[Update]:
    for count, token in enumerate(update.tokens, 1):
        is_last = count == len(update.tokens)
        yield Update(update.request_id, [token], finish_reason=update.finish_reason if is_last else None)
