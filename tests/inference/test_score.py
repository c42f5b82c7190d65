"""`Model.score` and the `score` command, against a module's plain call on one example at a time."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import transformer_jax as tj
from tests.support import ROOT, assert_refused, random_like, random_model, small_config, tokenizer
from transformer_jax.data import demo
from transformer_jax.data.corpus import Example, open_corpus
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS
from transformer_jax.inference import score
from transformer_jax.inference.search import Search
from transformer_jax.kernels import label_scores
from transformer_jax.models.interface import example_inputs, initial_params
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.model_io import load_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import Translation, task_for

GOLDEN = ROOT / "tests" / "golden"
PAIRS = list(demo.pairs("val"))[:24]
SOURCES = [source for source, _ in PAIRS]
TARGETS = [target for _, target in PAIRS]


def plain_score(logits, labels):
    log_probs = np.asarray(logits, np.float64)
    log_probs -= np.logaddexp.reduce(log_probs, axis=-1, keepdims=True)
    total = log_probs[np.arange(len(labels)), labels].sum()
    return tj.Score(pytest.approx(total, rel=1e-4), len(labels), log_probs.argmax(-1).tolist() == labels)


def plain_continuation_scores(model, contexts, continuations):
    """Each in a row of its own. The model is causal, so padding at the end changes nothing."""
    prompts = list(map(model.tokenizer.as_prompt, model.tokenizer.encode(contexts)))
    wholes = model.tokenizer.encode([context + rest for context, rest in zip(contexts, continuations, strict=True)])
    wholes = list(map(model.tokenizer.as_prompt, wholes))
    tokens = np.array([np.pad(ids, (0, 64 - len(ids))) for ids in wholes])
    logits = np.asarray(jax.jit(model.module.apply)({"params": model.params}, tokens, np.ones_like(tokens)))
    return [
        plain_score(row[len(prompt) - 1 : len(whole) - 1], whole[len(prompt) :])
        for row, prompt, whole in zip(logits, prompts, wholes, strict=True)
    ]


@pytest.fixture(scope="module")
def decoder():
    return random_model(kind="decoder", decoder_layers=1)


def encoded(model, context, continuation):
    [found] = task_for(model.config, model.tokenizer).scorable([Example((context, continuation), "a", 1)], "a")
    return found.context, found.target


def test_packed_continuations_score_as_they_do_alone(decoder, monkeypatch):
    monkeypatch.setattr(score, "SCORING_TOKENS", 128)  # several batches
    contexts = ["", *SOURCES[1:]]
    continuations = [" " + target for target in TARGETS]
    expected = plain_continuation_scores(decoder, contexts, continuations)
    assert decoder.score([*contexts, "The"], [*continuations, ""]) == [*expected, (0.0, 0, True)]
    assert decoder.score([], []) == []


@pytest.mark.parametrize(("vocab", "soft_cap"), [(37, 2.0), pytest.param(32, None, marks=pytest.mark.slow)])
def test_tiles_of_the_vocabulary_add_up_to_the_whole(vocab, soft_cap, monkeypatch):
    monkeypatch.setattr(label_scores, "CPU_TILE_VOCABULARY", 16)
    rng = np.random.default_rng(0)
    features, table, bias = (rng.normal(size=shape).astype(np.float32) for shape in [(4, 30, 5), (vocab, 5), (vocab,)])
    logits = features @ table.T + bias
    labels = np.where(rng.random((4, 30)) < 0.5, logits.argmax(-1), rng.integers(0, vocab, (4, 30)))
    is_scored = rng.random((4, 30)) < 0.7
    found = jax.jit(label_scores.label_scores, static_argnums=3)(features, table, bias, soft_cap, labels, is_scored)

    capped = soft_cap * np.tanh(logits / soft_cap) if soft_cap else logits
    expected = np.take_along_axis(capped, labels[..., None], -1)[..., 0] - np.logaddexp.reduce(capped, axis=-1)
    np.testing.assert_allclose(np.asarray(found.log_probs)[is_scored], expected[is_scored], atol=1e-5)
    np.testing.assert_array_equal(np.asarray(found.is_greedy)[is_scored], (logits.argmax(-1) == labels)[is_scored])


def test_the_split_of_context_and_continuation(caplog):
    model = tj.load(GOLDEN / "gpt2")
    [the], [the_cat] = model.tokenizer.encode(["The"]), model.tokenizer.encode(["The cat"])
    assert encoded(model, "The ", "cat") == encoded(model, "The", " cat") == (the, the_cat[len(the) :])
    assert encoded(model, "", "The cat") == ([model.tokenizer.start_id], the_cat)
    assert not caplog.messages

    context, target = encoded(model, "A dog. " * 500 + "The", " cat")
    assert context + target == model.tokenizer.encode(["A dog. " * 500 + "The cat"])[0][-model.config.max_length - 1 :]
    assert target == the_cat[len(the) :]
    assert "a, line 1: the context loses its beginning" in caplog.text


def test_a_continuation_within_the_contexts_last_token_is_still_scored(decoder, caplog):
    [whole] = decoder.tokenizer.encode(["The lamp"])
    context, target = encoded(decoder, "The lam", "p")
    assert (context, target) == (decoder.tokenizer.as_prompt(whole[:-1]), whole[-1:])
    assert "a token spans the context's end" in caplog.text


@pytest.mark.parametrize(
    ("contexts", "continuations", "options", "message"),
    [
        (["a", "b"], ["c"], {}, "there are 2 and 1"),
        (["a", "b"], ["c", None], {}, "the continuations, line 2: None is not a string"),
        (["a", "b"], ["c", " lamp" * 65], {}, "the pairs, line 2: longer than the 64 tokens"),
        (["a"], ["b"], {"prefix": "c"}, "a prefix needs a model of the kind encoder-decoder"),
        (["a"], ["b"], {"target_language": "de"}, "language needs a model of the kind encoder-decoder"),
    ],
)
def test_bad_input_is_refused(decoder, contexts, continuations, options, message):
    with pytest.raises(tj.InputError, match=message):
        decoder.score(contexts, continuations, **options)


def test_an_encoder_and_unknown_text_are_refused(command):
    assert_refused(command("score", GOLDEN / "bert", "demo:val"), "needs a model with a decoder")
    with pytest.raises(tj.InputError, match="unknown to the model's tokenizer"):
        tj.load(GOLDEN / "t5").score(["The cat"], ["我喜欢喝茶"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nllb", "bart", "mt5", "mbart-50"])
def test_the_command_scores_translations_as_transformers_does(name, command, tmp_path):
    golden = json.loads((GOLDEN / name / "translations.json").read_text())
    pairs = golden.pop("pairs")
    for side in "source", "target":
        first, *others = (pair[side] for pair in pairs)
        (tmp_path / side).write_text("\n".join([first, "", *others]))
    languages = [f"--{key.replace('_', '-')}={value}" for key, value in golden.items()]
    status, out, _ = command("score", GOLDEN / name, f"{tmp_path}/source,{tmp_path}/target", *languages)
    first, _blank, *others = map(json.loads, out.splitlines())
    assert status == 0
    assert [first, *others] == [
        {"log_prob": pytest.approx(sum(pair["log_probs"]), rel=1e-4), "tokens": len(pair["labels"])} for pair in pairs
    ]


@pytest.mark.slow
def test_a_translation_scores_as_it_does_alone():
    model = random_model()
    pieces = model.tokenizer
    expected = []
    for source, target in PAIRS[:3]:
        source_ids = pieces.as_source(pieces.encode(["Say: " + source])[0])
        labels = pieces.as_target(pieces.encode([target])[0])
        shifted = [model.config.start_token, *labels[:-1]]
        logits = jax.jit(model.module.apply)({"params": model.params}, np.array([source_ids]), np.array([shifted]))
        expected.append(plain_score(logits[0], labels))
    assert model.score([f" {source}\n" for source in SOURCES], TARGETS, prefix="Say: ")[:3] == expected


@pytest.mark.slow
def test_scores_are_those_of_beam_search_before_its_length_penalty():
    model = tj.load("hf:google-t5/t5-small")
    prefix = "translate English to German: "
    task = model.require(Translation, "this test")
    prompts = task.prompts([prefix + source for source in SOURCES[:6]], str)
    decode = dataclasses.replace(model.decode, beams=4, alpha=0.6)
    with model.computing() as on_device:
        updates = Search(decode).run(on_device, task, prompts)
    scores = model.score(SOURCES[:6], model.tokenizer.decode([update.tokens for update in updates]), prefix)
    for found, update in zip(scores, updates, strict=True):
        assert found.tokens == len(update.tokens)
        assert found.log_prob / ((5 + found.tokens) / 6) ** 0.6 == pytest.approx(update.score, abs=1e-3)


class Bigrams(nn.Module):
    config: tj.ModelConfig

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        x = nn.Embed(self.config.vocab_size, 8)(tokens) + jnp.sin(tj.segment_positions(segment_ids))[..., None]
        return nn.Dense(self.config.vocab_size)(x)


@pytest.mark.slow
def test_a_users_module_is_scored_by_its_call():
    config = small_config(kind="decoder", vocab_size=tokenizer().vocab_size)
    params = random_like(initial_params(Bigrams(config), jax.random.key(0), example_inputs(1)))
    model = tj.Model(SavedModel(config, params, tokenizer()), module=Bigrams)
    continuations = [" " + target for target in TARGETS]
    assert model.score(SOURCES, continuations) == plain_continuation_scores(model, SOURCES, continuations)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "marian"])
@pytest.mark.parametrize("axes", [{"data": 2, "tensor": 2}, {"fsdp": 2, "context": 2}])
def test_any_mesh_gives_the_same_scores(name, axes):
    saved = load_model(str(GOLDEN / name))
    pairs = ["The cat", "A dog sat", ""] * 5, [" runs in the park", " on the mat", "The cat"] * 5
    on_mesh = tj.Model(saved, make_mesh(**axes, devices=jax.devices()[:4]))
    np.testing.assert_allclose(on_mesh.score(*pairs), tj.Model(saved).score(*pairs), rtol=1e-4)


@pytest.mark.slow
def test_plain_text_is_scored_by_line_and_a_long_line_in_windows(decoder, tmp_path):
    lines = [SOURCES[0], "", " ".join(SOURCES), SOURCES[1]]
    (tmp_path / "a.txt").write_text("\n".join(lines) + "\n")
    first, blank, long, last = decoder.score_corpus(tmp_path / "a.txt")
    assert [first, last] == plain_continuation_scores(decoder, ["", ""], SOURCES[:2])
    assert blank == (0.0, 0, True)

    ids = decoder.tokenizer.as_prompt(decoder.tokenizer.encode([lines[2]])[0])
    total = 0.0
    for start in range(0, len(ids) - 1, 64):
        window = ids[start : start + 65]
        logits = decoder.module.apply({"params": decoder.params}, np.array([window[:-1]]))
        total += plain_score(logits[0], window[1:]).log_prob.expected
    assert len(ids) > 128 and long[:2] == (pytest.approx(total, rel=1e-4), len(ids) - 1)


def test_a_table_may_name_its_fields_as_score_does(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"continuation": " mat", "context": "The cat sat on the"}\n')
    [example] = open_corpus(str(tmp_path / "a.jsonl"), DOCUMENTS_OR_PROMPTS).read()
    assert list(example.texts) == ["The cat sat on the", " mat"]


@pytest.mark.slow
def test_conversations_are_scored_on_the_tokens_that_evaluate_counts(tmp_path):
    model = tj.load("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, SOURCES, strict=False)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": turns[:count]}) + "\n" for count in (4, 1, 2)))
    log_probs, tokens, _ = np.transpose(list(model.score_corpus(tmp_path / "a.jsonl")))
    replies = [len(ids) + 1 for ids in model.tokenizer.encode([SOURCES[1], SOURCES[3]])]
    assert tokens.tolist() == [sum(replies), 0, replies[0]]
    perplexity = model.evaluate(tmp_path / "a.jsonl")["perplexity"]
    assert np.exp(-log_probs.sum() / tokens.sum()) == pytest.approx(perplexity, rel=1e-4)
