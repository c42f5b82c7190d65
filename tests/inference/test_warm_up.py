"""After `Model.warm_up`, calls give what they gave before, and compile nothing."""

import numpy as np
import pytest

import transformer_jax as tj
from tests.golden.chat_styles import turns
from tests.inference.test_chat import chat_model
from tests.support import FIXTURES, ROOT, compilations, random_model
from transformer_jax.data import demo
from transformer_jax.errors import InputError
from transformer_jax.inference import encoder
from transformer_jax.inference.capacity import Capacity
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks.encoder_inputs import EncoderInput

SLOW = pytest.mark.slow
GOLDEN = ROOT / "tests" / "golden"
LINES = [source for source, _ in demo.pairs("val")[:40]]


def assert_same_without_compiling(model, calls, **settings):
    with compilations() as compiled:
        before = calls()
    assert compiled  # which shows that they are counted
    model.warm_up(**settings)
    with compilations() as compiled:
        after = calls()
    assert compiled == []
    np.testing.assert_equal(after, before)


@SLOW
@pytest.mark.parametrize("members", [1, 2])
def test_a_translator_takes_calls_of_any_size(members):
    model = tj.load([FIXTURES / "format1" / "export"] * members)

    def calls():
        whole = model.translate([" ".join(LINES[:5]), ""], split_sentences=False, details=True)
        return whole, [model.translate(LINES[:count]) for count in (1, 9)]

    assert_same_without_compiling(model, calls, rows=2)


@SLOW
@pytest.mark.parametrize("name", ["m2m-100", "mbart"])
def test_all_the_languages_of_a_translator_share_their_programs(name):
    model = tj.load(GOLDEN / name)
    source, *targets = list(model.tokenizer.languages.ids)[:3]

    def calls():
        return [
            model.translate(["A cat", "A dog"], source_language=source, target_language=target, max_tokens=8)
            for target in targets
        ]

    assert_same_without_compiling(model, calls, rows=1, context=24, max_tokens=8)


@SLOW
def test_a_language_model_generates_and_chats_and_takes_a_longer_text_as_before():
    model = chat_model.__wrapped__()

    def calls():
        replies = [model.chat(turns("Hi"), 12, seed=seed, details=True) for seed in range(6)]
        assert "end_token" in {reply.finish_reason for reply in replies}
        streamed = "".join(model.stream_chat(turns("Hi"), 12, seed=1))
        return replies, streamed, model.generate(["a", "b" * 70, "a"], 9, stop="dd")

    longer = model.generate(["a" * 90], 20)
    assert_same_without_compiling(model, calls, rows=2, context=100)
    assert model.generate(["a" * 90], 20) == longer


@SLOW
def test_an_encoder_embeds_and_classifies():
    model = random_model(kind="encoder", head="classifier", labels=("a", "b"), max_length=160, token_types=2)
    batches = [[], LINES[:1], [" ".join(LINES[:12]), *LINES * 3]]

    def calls():
        pairs = model.classify([(LINES[0], LINES[1]), LINES[2]])
        return *map(model.embed, batches), [scores["a"] for scores in (*pairs, *model.classify(LINES[:1]))]

    before = calls()
    model.warm_up()
    with compilations() as compiled:
        after = calls()
    assert compiled == []
    for found, expected in zip(after, before, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("texts", "shapes"), [(1, [(1, 32)]), (10, [(2, 128), (1, 64)]), (21, [(4, 128), (1, 128), (1, 32)])]
)
def test_a_few_texts_to_embed_get_few_batches_with_little_padding(texts, shapes):
    batches = encoder._fixed_batches([EncoderInput([1] * 30, [])] * texts, Capacity.of(512), second_type=0)
    assert [arrays["tokens"].shape for arrays, _ in batches] == shapes


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"rows": 0}, "rows must be"), ({"context": 65}, "to this model's 64"), ({"beams": 2}, "option of the search")],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        random_model(kind="decoder").warm_up(**settings)


def test_a_language_model_with_a_block_of_its_own_is_refused():
    class OwnBlock(tj.Block):
        pass

    ours = random_model(kind="decoder")
    saved = SavedModel(ours.config, ours.params, ours.tokenizer)
    with pytest.raises(InputError, match="warming up needs"):
        tj.Model(saved, module=lambda config: tj.DecoderOnly(config, block=OwnBlock)).warm_up()
