"""What a `Model` makes of odd texts and of edited weights."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.support import FIXTURES, ROOT, assert_refused, random_model
from transformer_jax.storage.model_io import export_model, load_model

EXPORT = FIXTURES / "format1" / "export"
LINE = "The girl buys the lamp."
CALLS = {
    "translate": ("encoder-decoder", lambda model, texts: model.translate(texts)),
    "generate": ("decoder", lambda model, texts: model.generate(texts, 4)),
    "stream": ("decoder", lambda model, texts: list(model.stream(list(texts)[-1], 4))),
    "hidden_states": ("encoder", lambda model, texts: [x.tolist() for x in model.hidden_states(texts)]),
    "fill_masks": ("encoder", lambda model, texts: model.fill_masks(texts)),
    "attention": ("encoder", lambda model, texts: model.attention(list(texts)[-1])["encoder"].weights.tolist()),
}


def model_of(kind):
    return tj.load(EXPORT) if kind == "encoder-decoder" else random_model(kind=kind, encoder_layers=1, decoder_layers=1)


def overflowing(params):
    """Finite weights whose products are not."""
    return jax.tree.map(lambda x: x * np.float32(1e30), params)


@pytest.mark.parametrize("call", CALLS)
def test_texts_may_come_from_any_iterable_and_must_be_text(call):
    kind, run = CALLS[call]
    model = model_of(kind)
    assert run(model, iter([LINE])) == run(model, np.array([LINE])) == run(model, [LINE])
    for bad, cause in (
        (None, "None is not a string"),
        (np.nan, "nan is not"),
        (b"a", "b'a' is not"),
        ("a\udc80", "DC80"),
    ):
        with pytest.raises(tj.InputError, match=f"(line 2|the prompt|the text): .*{cause}"):
            run(model, [LINE, bad])


@pytest.mark.parametrize("call", CALLS)
def test_weights_that_are_not_finite_or_that_overflow_are_an_error(call):
    kind, run = CALLS[call]
    model = model_of(kind)
    model.params = overflowing(model.params)
    with pytest.raises(tj.InputError, match="overflows"):
        run(model, [LINE])
    model.params["embedding"]["tokens"] = model.params["embedding"]["tokens"].copy()
    model.params["embedding"]["tokens"][5, 0] = np.nan
    with pytest.raises(tj.InputError, match="weights embedding/tokens hold NaN"):
        run(model, [LINE])


def test_a_loaded_weight_that_is_set_to_nan_in_place_gives_no_text():
    model = model_of("decoder")
    model.params["embedding"]["tokens"][:] = np.nan
    with pytest.raises(tj.InputError, match="not finite"):
        model.generate([LINE], 4)


@pytest.mark.slow
def test_weights_are_held_to_the_config_as_it_is_now():
    model = random_model(kind="decoder")
    deeper = random_model(kind="decoder", decoder_layers=model.config.decoder_layers + 1)
    model.config = deeper.config
    with pytest.raises(tj.InputError, match="params needs an array of the shape"):
        model.generate([LINE], 2)
    model.params = deeper.params
    assert model.generate([LINE], 2) == deeper.generate([LINE], 2)


def test_a_model_that_overflows_prints_no_result(command, tmp_path):
    saved = load_model(EXPORT)
    export_model(dataclasses.replace(saved, params=overflowing(saved.params)), tmp_path / "model")
    (tmp_path / "a.tsv").write_text(f"{LINE}\tDas Mädchen kauft die Lampe.\n")
    assert_refused(command("evaluate", tmp_path / "model", tmp_path / "a.tsv", "--json"), "overflows")
    assert_refused(command("translate", tmp_path / "model", "--input", tmp_path / "a.tsv"), "overflows")
    by_path = tj.load(EXPORT).evaluate(tmp_path / "a.tsv")
    assert by_path == json.loads(command("evaluate", EXPORT, tmp_path / "a.tsv", "--json")[1])


def test_an_edit_of_params_after_the_first_call_works_or_is_refused():
    model = model_of("encoder")
    before = model.hidden_states([LINE])[0]
    table = model.params["embedding"]["tokens"]
    with pytest.raises(ValueError, match="read-only"):
        table *= 2
    model.params["embedding"]["tokens"] = table[::-1].copy()
    fresh = model_of("encoder")
    fresh.params["embedding"]["tokens"][:] = table[::-1]  # in place, before its first call
    np.testing.assert_array_equal(model.hidden_states([LINE])[0], fresh.hidden_states([LINE])[0])
    assert not np.allclose(model.hidden_states([LINE])[0], before)


@pytest.mark.parametrize("model", [lambda: tj.load(ROOT / "tests" / "golden" / "bert"), lambda: model_of("encoder")])
def test_filling_masks_changes_only_the_masks(model):
    model = model()
    before, between, after = "Zoë  paid $4.50 🙂 ", " (a-", ").\n"
    filled, plain = model.fill_masks([f"{before}[MASK]{between}[MASK]{after}", before])
    assert plain == before and filled.startswith(before) and filled.endswith(after)
    words = filled.removeprefix(before).removesuffix(after).split(between)
    assert len(words) == 2 and all(word.split() == [word] and "#" not in word and word != "[MASK]" for word in words)


def test_attention_compiles_once_for_texts_of_like_length(caplog):
    model = model_of("encoder")
    model.attention(LINE)
    with jax.log_compiles():
        model.attention(LINE)
        model.attention("The man")
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.translate({"en": LINE}), "not a dict"),
        (lambda model: model.translate(np.array([[LINE, LINE]])), "one column"),
        (lambda model: model.translate(None), "list of strings"),
        (lambda model: model.evaluate(("a.en", "a.de")), '"a.en,a.de"'),
        (lambda model: model.evaluate("demo:val", columns=["en", "de"]), '"en,de"'),
        (lambda model: model.evaluate("demo:val", encoding=None), "encoding: None"),
        (lambda model: model.evaluate("demo:val", header="no"), "header"),
        (lambda model: model.evaluate("demo:val", bleu_tokenizer=None), "None"),
        (lambda _: tj.load(None), "model: None"),
        (lambda _: tj.load(EXPORT, mesh=3), "mesh"),
        (lambda _: tj.load(EXPORT, mesh={"tensor": "2"}), "mesh.tensor"),
        (lambda _: tj.load(EXPORT, dtype=None), "dtype"),
    ],
)
def test_an_argument_of_the_wrong_type_is_an_input_error(call, message):
    with pytest.raises(tj.InputError, match=message):
        call(tj.load(EXPORT))


@pytest.mark.parametrize(("name", "array"), [("tokens", np.ones((3, 4))), ("tokens", None), ("token", np.ones(1))])
def test_a_weight_that_does_not_fit_the_model_is_named(name, array):
    model = tj.load(EXPORT)
    model.params["embedding"][name] = array
    with pytest.raises(tj.InputError, match=f"embedding/{name},"):
        model.translate([LINE])
