"""The texts of a reply, from given tokens."""

import asyncio
import random

import pytest
from etils import epath

from tests.golden import chat_styles
from transformer_jax.engine import Request, Update
from transformer_jax.inference import continuation
from transformer_jax.inference.continuation import Ending
from transformer_jax.server.choices import Choices
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer


class ScriptedCall:
    """A call whose one text gets these tokens, `step` at a time."""

    def __init__(self, tokens, step=1):
        self.updates = [Update(0, tokens[start : start + step]) for start in range(0, len(tokens), step)]
        self.updates[-1] = self.updates[-1]._replace(finish_reason="length_limit")

    def submit(self, requests):
        pass

    def stop(self, index):
        pass

    async def next_update(self):
        return 0, self.updates.pop(0)


@pytest.mark.parametrize("style", ["chatml", "mistral"])  # byte-level, and with byte fallback
def test_characters_of_several_tokens_come_whole_and_once(style):
    tokenizer = PipelineTokenizer(chat_styles.files(style), epath.Path("folder"), Conventions())
    text = "a日本🙂 é"
    [tokens] = tokenizer.encode([text])

    def choices(tokens):
        return Choices(ScriptedCall(tokens), tokenizer, [Request([0], 99)], Ending((), is_reply=True))

    async def streamed():
        return [part.text async for part in choices(tokens).parts() if part.text]

    assert asyncio.run(streamed()) == list(text)
    for count in range(1, len(tokens) + 1):  # most of which end within a character
        [whole] = asyncio.run(choices(tokens[:count]).whole())
        assert [whole.text] == tokenizer.decode([tokens[:count]])


@pytest.mark.parametrize("style", ["chatml", "mistral"])
def test_a_long_text_is_not_decoded_whole_for_each_token(style, monkeypatch):
    monkeypatch.setattr(continuation, "SET_ASIDE_EVERY", 10)
    tokenizer = PipelineTokenizer(chat_styles.files(style), epath.Path("folder"), Conventions())
    text = "".join(random.Random(0).choices(["a", " the", "  ", "\n", " .", "é", "日本", "🙂"], k=500))
    [tokens] = tokenizer.encode([text])
    decode = tokenizer.decode
    lengths = []
    monkeypatch.setattr(tokenizer, "decode", lambda sequences: lengths.extend(map(len, sequences)) or decode(sequences))
    choices = Choices(ScriptedCall(tokens), tokenizer, [Request([0], 9999)], Ending((), is_reply=True))

    async def streamed():
        return "".join([part.text async for part in choices.parts()])

    assert [asyncio.run(streamed())] == decode([tokens])
    assert max(lengths) < len(tokens) / 3


@pytest.mark.parametrize("step", [1, 2, 16])
@pytest.mark.parametrize(("stop", "text", "count"), [((), "abcd", 5), (("bc",), "a", 3)])
def test_usage_counts_up_to_the_end_however_many_tokens_come_at_once(step, stop, text, count):
    tokenizer = PipelineTokenizer(chat_styles.files("chatml"), epath.Path("folder"), Conventions())
    [letters] = tokenizer.encode(["abcd"])
    call = ScriptedCall([*letters, tokenizer.end_id, *letters], step)
    choices = Choices(call, tokenizer, [Request([0], 99)], Ending(tokenizer.end_ids, stop, is_reply=True))
    [whole] = asyncio.run(choices.whole())
    assert (whole.text, whole.finish_reason, choices.tokens) == (text, "stop", count)
