"""A translator's and an encoder's routes."""

import concurrent.futures
import dataclasses
from urllib.parse import urlencode

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

import transformer_jax as tj
from tests.server.running import NAME, serving
from tests.support import FIXTURES, ROOT, compilations, random_model
from transformer_jax.data import demo
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.whole_texts import Embedding
from transformer_jax.server.embeddings import EmbeddingEngine
from transformer_jax.tasks import sources
from transformer_jax.tasks.encoder_inputs import EncoderInput
from transformer_jax.tasks.sentences import split_sentences

pytestmark = pytest.mark.slow
LINES = [source for source, _ in demo.pairs("val")[:30]]
DIRECTION = {"source": "en", "target": "de"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def translator():
    """The demo's model, warmed up, and what it made of `LINES` and of a paragraph before that."""
    model = tj.load(FIXTURES / "format1" / "export")
    model.decode = dataclasses.replace(model.decode, split_sentences=True)
    lines = [*LINES, " ".join(LINES[:3])]
    expected = dict(zip(lines, model.translate(lines), strict=True))
    model.warm_up(rows=2, context=64)
    return model, expected


def test_translations_are_the_offline_ones(translator):
    model, expected = translator
    with serving(model) as client, compilations() as compiled, concurrent.futures.ThreadPoolExecutor(8) as pool:

        def translate(q):
            return client.ask("/translate", {"q": q, "format": "text", "alternatives": 0} | DIRECTION)[1]

        assert list(pool.map(translate, expected)) == [{"translatedText": text} for text in expected.values()]
        first, second = expected[LINES[0]], expected[LINES[1]]
        assert translate([f"{LINES[0]}\r\n\n{LINES[1]}", ""]) == {"translatedText": [f"{first}\n\n{second}", ""]}
        assert translate("") == {"translatedText": ""}
    assert compiled == []


def test_libretranslates_forms_keys_languages_and_errors(translator):
    model, expected = translator
    with serving(model, api_key="secret", source_language="en", target_language="de") as client:
        asked = {"q": LINES[0], "api_key": "secret"} | DIRECTION
        right = 200, {"translatedText": expected[LINES[0]]}
        assert client.ask("/translate", urlencode(asked), FORM) == right
        assert client.ask("/translate", asked | {"source": "auto"}) == right
        assert client.ask("/translate", asked | {"api_key": "wrong"})[0] == 401
        assert client.ask("/languages")[1][0] == {"code": "en", "name": "en", "targets": ["de"]}
        for changes, words in [
            ({"target": "fr"}, "'fr' is not supported as the target"),
            ({"source": "de"}, "'de' is not supported as the source"),
            ({"target": None}, "target: Field required"),
            ({"format": "html"}, "does not support format"),
            ({"alternatives": 2}, "does not support alternatives"),
            ({"q": ["A lamp.", "A lamp.\n" + "the lamp " * 99]}, "text 2, line 2: "),
        ]:
            status, reply = client.ask("/translate", asked | changes)
            assert status == 400 and words in reply["error"]


def test_a_huge_request_is_refused_before_most_of_it_is_read(translator, monkeypatch):
    model, _ = translator
    split = []
    monkeypatch.setattr(sources, "split_sentences", lambda line: split.append(line) or split_sentences(line))
    with serving(model, max_body=2**21) as client:
        for body, headers, words in [
            ({"q": "Go to bed. " * 190_000} | DIRECTION, {}, "line 1: 2,090,000 characters"),
            ({"q": ("Go to bed. " * 200 + "\n") * 200} | DIRECTION, {}, "line 2: that makes more than the 256"),
            ("q&" * 10**6, FORM, "more than 272 fields"),
        ]:
            status, reply = client.ask("/translate", body, headers)
            assert status == 400 and words in reply["error"]
    assert len(split) == 2


def test_a_request_chooses_among_a_models_tags(translator, monkeypatch):
    model, _ = translator
    monkeypatch.setattr(model, "prefixes", {"<2de> ": [""], "<2en> ": [""]})
    with serving(model) as client:
        for target in "de", "en":
            _, reply = client.ask("/translate", {"q": LINES[:3], "source": "auto", "target": target})
            assert reply["translatedText"] == model.translate(LINES[:3], prefix=f"<2{target}> ")
        assert client.ask("/translate", {"q": "A lamp.", "source": "en", "target": "fr"})[0] == 400
    with pytest.raises(tj.InputError, match="not '<2fr>'"):
        serving(model, prefix="<2fr>")


def test_a_request_chooses_a_multilingual_models_languages():
    model = tj.load(ROOT / "tests" / "golden" / "nllb")
    model.decode = dataclasses.replace(model.decode, max_tokens=8)
    source, *targets = list(model.tokenizer.languages.ids)[:3]
    expected = [model.translate(["A cat"], source_language=source, target_language=target)[0] for target in targets]
    model.warm_up(rows=1, context=24)
    with serving(model) as client:
        replies = [client.ask("/translate", {"q": "A cat", "source": source, "target": t})[1] for t in targets]
        assert [reply["translatedText"] for reply in replies] == expected
        assert "does not detect" in client.ask("/translate", {"q": "A", "source": "auto", "target": source})[1]["error"]
        assert client.metric("compilations_total") == 0


def test_embeddings_are_the_offline_ones():
    model = random_model(kind="encoder")
    expected = model.embed(LINES)
    model.warm_up()
    with serving(model) as client, client.openai() as api, compilations() as compiled:
        packed = api.embeddings.create(model=NAME, input=LINES)  # the client asks for base64
        plain = api.embeddings.create(model=NAME, input=LINES[0], encoding_format="float", dimensions=16)
        np.testing.assert_allclose([item.embedding for item in packed.data], expected, atol=1e-5)
        np.testing.assert_allclose(plain.data[0].embedding, expected[0], atol=1e-5)
        CreateEmbeddingResponse.model_validate(plain.to_dict(), strict=True)
        assert plain.usage.prompt_tokens == len(model.tokenizer.encode(LINES[:1])[0]) + 2
        for refused in {"input": "a " * 99}, {"input": [[1, 2]]}, {"input": "a", "dimensions": 8}:
            with pytest.raises(openai.BadRequestError):
                api.embeddings.create(model=NAME, **refused)
    assert compiled == []


def test_a_text_that_overflows_harms_none_that_is_packed_beside_it():
    model = random_model(kind="encoder")
    with model.computing() as on_device:
        table = on_device.variables["params"]["embedding"]
        table["tokens"] = table["tokens"].at[9].set(np.nan)
        engine = EmbeddingEngine(on_device, Embedding(model.config, model.tokenizer), Capacity.of(64))
        for tokens in [5, 6], [5, 9], [7]:
            engine.submit(EncoderInput(tokens, []))
        assert [update.finish_reason for update in engine.step()] == ["end_token", "numerical_failure", "end_token"]
