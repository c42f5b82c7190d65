import jax
import numpy as np
import pytest

from tests.support import MODERN, random_model, set_decoding_budget
from transformer_jax.errors import InputError
from transformer_jax.inference.model import Model
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.model_io import export_model
from transformer_jax.storage.saved import SavedModel

PROMPTS = ["The", "", "A man sees the old lamp because it is cheap. " * 3, "Der Koch"]


@pytest.fixture(
    scope="module", params=[{"positions": "learned"}, MODERN | {"kv_heads": 2, "window": 4}], ids=["gpt", "llama"]
)
def model(request):
    return random_model(kind="decoder", decoder_layers=1, **request.param)


def greedy_without_cache(model, prompt, count):
    ids = [model.tokenizer.start_id, *model.tokenizer.encode([prompt])[0]]
    apply = jax.jit(model.module.apply)
    for _ in range(min(count, 64 - len(ids))):
        ids.append(
            int(apply({"params": model.params}, np.pad([ids], ((0, 0), (0, 64 - len(ids)))))[0, len(ids) - 1].argmax())
        )
        if ids[-1] == model.tokenizer.end_id:
            break
    return model.tokenizer.decode([ids])[0].removeprefix(prompt)


def test_greedy_text_equals_uncached_up_to_the_models_last_position(model):
    assert model.generate(PROMPTS, temperature=0) == [greedy_without_cache(model, prompt, 128) for prompt in PROMPTS]


def test_a_prompt_gives_the_same_text_alone_in_a_batch_and_streamed(model):
    settings = {"max_tokens": 12, "temperature": 1.5, "top_p": 0.9, "seed": 3}
    together = model.generate([*PROMPTS, PROMPTS[0]], **settings)
    assert [model.generate([prompt], **settings)[0] for prompt in PROMPTS] == together[:4] and together[4] != together[
        0
    ]
    pieces = list(model.stream(PROMPTS[0], **settings))
    assert "".join(pieces) == together[0] and len(pieces) > 3


def test_details_say_why_a_text_ended(model):
    """The end token's logit is scaled up, so that some continuations reach it."""
    params = jax.tree.map(np.copy, model.params)
    params["embedding"]["tokens"][model.tokenizer.end_id] *= 8
    model = Model(SavedModel(model.config, params, model.tokenizer))
    prompts = [f"The {n} men" for n in range(40)]
    texts = model.generate(prompts, 3)
    outputs = model.generate(prompts, 3, details=True)
    assert [output.text for output in outputs] == texts and {type(text) for text in texts} == {str}
    assert {output.finish_reason for output in outputs} == {"end_token", "length_limit"}
    for output, longer in zip(outputs, model.generate(prompts, 30), strict=True):
        assert output.finish_reason == "length_limit" or output.text == longer

    *parts, last = model.stream(prompts[0], 3, details=True)
    assert {part.finish_reason for part in parts} <= {None} and last.finish_reason == outputs[0].finish_reason


def test_a_mesh_gives_what_one_device_gives(model, monkeypatch):
    saved, prompts = SavedModel(model.config, model.params, model.tokenizer), [f"The {n} men" for n in range(9)]
    expected = model.generate(prompts, 12)
    set_decoding_budget(monkeypatch, beams=2, refill_groups=2)
    assert Model(saved, make_mesh(data=2, tensor=4)).generate(prompts, 12) == expected


def test_new_sampling_values_compile_nothing(model):
    texts = model.generate(["The"], 12)
    with jax.no_tracing():
        for settings in {"seed": 1}, {"temperature": 3}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9, "seed": 2}:
            texts += model.generate(["The"], 12, **settings)
    assert len(set(texts)) == 5


def test_what_does_not_fit_is_refused(model):
    with pytest.raises(InputError, match=r"line 2 \(with 40 new tokens to come\): \d+ tokens, .* room for 23"):
        model.generate(["The", PROMPTS[2]], 40)
    with pytest.raises(InputError, match="max_tokens must be from 1 to 63"):
        model.generate(["The"], 64)


def test_the_command_prints_a_line_for_each_prompt(model, command, tmp_path):
    export_model(SavedModel(model.config, model.params, model.tokenizer), tmp_path / "model")
    settings = "--max-tokens", 12, "--seed", 3
    assert (
        command("generate", tmp_path / "model", "--prompt", "The", *settings)[1]
        == model.generate(["The"], 12, seed=3)[0] + "\n"
    )
    (tmp_path / "prompts").write_text("The\nDer\n\n")
    assert command("generate", tmp_path / "model", "--input", tmp_path / "prompts", *settings)[1].count("\n") == 3


def test_an_encoder_gives_hidden_states_and_fills_masks():
    model = random_model(kind="encoder", encoder_layers=1)
    pieces, variables = model.tokenizer, {"params": model.params}
    before, after = pieces.encode(["The man", " the lamp."])
    ids = np.array([[pieces.start_id, *before, pieces.mask_id, *after, pieces.end_id]])
    states = model.hidden_states(["The man [MASK] the lamp.", PROMPTS[2]])[0]
    np.testing.assert_allclose(states, model.module.apply(variables, ids, method="hidden")[0], atol=1e-5)
    ids[0, len(before) + 1] = 3 + model.module.apply(variables, ids)[0, len(before) + 1, 3:].argmax()
    assert model.fill_masks(["The man [MASK] the lamp."]) == pieces.decode(ids)
