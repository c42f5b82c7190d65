"""What a pretrained model brings beside its weights: used as transformers uses it, and kept in every export."""

import dataclasses
import json
import math

import pytest

import transformer_jax as tj
from tests.golden.variants import DECODING, PROMPTS, TEXTS, VARIANTS, edited, expected, variant, with_decoding
from tests.support import assert_refused, metrics

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture
def exported(command, tmp_path):
    """The Hugging Face export of a model's native export, so that what arrives has survived both."""

    def export(model):
        assert command("export", model, tmp_path / "native")[0] == 0
        assert command("export", tmp_path / "native", tmp_path / "again", "--format", "huggingface")[0] == 0
        return tmp_path / "again"

    return export


def rows(folder, *examples):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return str(path)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_text_gets_the_tokens_that_transformers_gives_it(name, exported, tmp_path):
    folder = variant(name, tmp_path)
    for model in tj.load(folder), tj.load(exported(folder)), tj.load(tmp_path / "native"):
        tokenizer = model.tokenizer
        frame = tokenizer.as_prompt if model.config.kind == "decoder" else tokenizer.as_source
        assert list(map(frame, tokenizer.encode(TEXTS))) == expected(name)["ids"]


@pytest.mark.parametrize(
    "name",
    [
        "end tokens",
        "greedy",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("older fields", "top-k of one")),
    ],
)
def test_the_models_own_settings_give_the_text_of_transformers(name, exported, command, tmp_path):
    folder = exported(variant(name, tmp_path))
    assert tj.load(folder).generate(TEXTS[:1]) == [expected(name)["continuation"]]
    assert command("generate", tmp_path / "native", "--prompt", TEXTS[0])[1] == expected(name)["continuation"] + "\n"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "all at once" else pytest.mark.slow)
        for name, (base, _) in DECODING.items()
        if base == "llama-long"
    ],
)
def test_penalties_and_bans_give_the_greedy_text_of_transformers(name, exported, tmp_path, caplog):
    tj.load(with_decoding(name, tmp_path))
    assert "not applied" not in caplog.text
    folder = exported(tmp_path / name)
    assert read(folder, "generation_config").items() >= DECODING[name][1].items()
    model = tj.load(folder)
    assert model.generate(PROMPTS) == expected(name)
    assert "".join(model.stream(PROMPTS[1])) == expected(name)[1]


@pytest.mark.parametrize("name", [pytest.param("forced token", marks=pytest.mark.slow), "forced special token"])
def test_a_translation_starts_with_the_forced_token(name, exported, tmp_path):
    folder = exported(with_decoding(name, tmp_path))
    settings = read(folder, "generation_config")
    assert settings["forced_bos_token_id"] not in settings["suppress_tokens"]
    model = tj.load(folder)
    model.decode = dataclasses.replace(model.decode, extra_length=12)
    for ours, theirs in zip(model.translate(PROMPTS[1:], warn=False), expected(name), strict=True):
        assert ours.startswith(theirs)  # which stops at its `max_length`


@pytest.mark.parametrize(("base", "token"), [("t5", 1), ("t5", 9999), ("gpt2", 9999)])
def test_a_forced_token_that_can_start_no_text_is_refused(base, token, tmp_path):
    with pytest.raises(tj.InputError, match=f"forced_bos_token_id={token} is"):
        tj.load(edited(tmp_path / "model", base, generation_config={"forced_bos_token_id": token}))


def test_a_translator_keeps_its_settings_and_names_those_that_its_search_lacks(exported, tmp_path, caplog):
    settings = {"no_repeat_ngram_size": 3, "min_length": 5, "bad_words_ids": [[5, 6]], "do_sample": True}
    tj.load(edited(tmp_path / "model", "t5", generation_config=settings))
    assert caplog.text.endswith("not applied in decoding here: do_sample=true\n")
    assert read(exported(tmp_path / "model"), "generation_config").items() >= settings.items()


def test_what_the_user_sets_comes_before_the_models_settings(tmp_path):
    model, greedy = tj.load(variant("greedy", tmp_path)), expected("greedy")["continuation"]
    assert model.generate(TEXTS[:1], max_tokens=3) == [greedy[:3]]
    for how in {"temperature": 1}, {"top_k": 40}, {"top_p": 0.99}:
        assert model.generate(TEXTS[:1], **how) != [greedy]
    assert model.generate(TEXTS[:1], top_k=None) == model.generate(TEXTS[:1], top_p=1e-40) == [greedy]


@pytest.mark.parametrize("name", ["greedy", "start", pytest.param("cls and sep", marks=pytest.mark.slow)])
def test_each_window_gets_only_the_start_token_that_the_tokenizer_adds(name, tmp_path):
    scores = tj.load(variant(name, tmp_path)).evaluate(rows(tmp_path, *({"text": text} for text in TEXTS)))
    assert scores["perplexity"] == pytest.approx(expected(name)["perplexity"], rel=1e-4)


@pytest.mark.slow
def test_a_translator_is_scored_with_the_start_token_of_its_template(tmp_path):
    pairs = ({"source": source, "target": target} for source, target in zip(TEXTS, TEXTS[::-1], strict=True))
    scores = tj.load(variant("unigram start", tmp_path)).evaluate(rows(tmp_path, *pairs), beams=1)
    assert scores["perplexity"] == pytest.approx(expected("unigram start")["perplexity"], rel=1e-4)


def test_a_decoder_that_also_names_cls_and_sep_starts_and_ends_with_bos_and_eos(exported, tmp_path):
    tokenizer = tj.load(exported(variant("cls and sep", tmp_path))).tokenizer
    assert tokenizer.pieces([tokenizer.start_id, tokenizer.end_id]) == ["<s>", "</s>"]


def test_export_keeps_generation_settings_end_tokens_and_chat_templates(exported, tmp_path, caplog):
    settings = {"eos_token_id": [0, 13], "pad_token_id": 7, "do_sample": True, "top_p": 0.9, "typical_p": 0.8}
    config = {"eos_token_id": [0, 13], "task_specific_params": {"text-generation": {"max_length": 50}}}
    folder = edited(
        tmp_path / "model", "gpt2", generation_config=settings, config=config, tokenizer_config={"chat_template": "a"}
    )
    (folder / "additional_chat_templates").mkdir()
    templates = "chat_template.jinja", "additional_chat_templates/tools.jinja"
    for name in templates:
        (folder / name).write_text(TEMPLATE + name)
    tj.load(folder)
    assert "not applied in decoding here: typical_p=0.8" in caplog.text
    again = exported(folder)
    assert read(again, "generation_config").items() >= settings.items()
    assert read(again, "config").items() >= config.items()
    assert read(again, "tokenizer_config")["chat_template"] == "a"
    assert [(again / name).read_text() for name in templates] == [TEMPLATE + name for name in templates]


@pytest.mark.parametrize("file", ["generation_config", "config"])
def test_a_translator_brings_its_beam_search(file, exported, tmp_path):
    settings = {"num_beams": 6, "length_penalty": 2.0, "max_length": 30, "bad_words_ids": [[95]]}
    again = exported(edited(tmp_path / "model", "marian", **{file: settings}))
    for folder in tmp_path / "model", again:
        decode = tj.load(folder).decode
        assert (decode.beams, decode.length_penalty, decode.max_tokens, decode.split_sentences) == (6, 2.0, 29, True)
    assert read(again, "generation_config").items() >= settings.items()


@pytest.mark.parametrize("config", [{}, {"max_length": 20}])
def test_an_exported_t5_may_run_to_its_full_length(config, exported, tmp_path):
    settings = read(exported(edited(tmp_path / "model", "t5", config=config)), "generation_config")
    assert (settings["max_length"], settings["num_beams"]) == (512, 4)


@pytest.mark.parametrize(
    ("base", "rates", "ours"),
    [
        ("gpt2", {"resid_pdrop": 0.2, "embd_pdrop": 0.05, "attn_pdrop": 0.3}, (0.2, 0.3)),
        ("llama-long", {"attention_dropout": 0.3}, (0, 0.3)),
        ("bert", {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0}, (0.2, 0)),
        ("marian", {"dropout": 0.2, "attention_dropout": 0.3, "activation_dropout": 0.4}, (0.2, 0.3)),
        ("t5", {"dropout_rate": 0.2}, (0.2, 0.2)),
    ],
)
def test_dropout_rates_are_read_and_kept(base, rates, ours, exported, tmp_path):
    again = exported(edited(tmp_path / "model", base, config=rates))
    config = tj.load(tmp_path / "model").config
    assert (config.dropout, config.attention_dropout) == ours
    assert read(again, "config").items() >= rates.items()


@pytest.mark.parametrize(
    ("base", "file", "settings"),
    [
        ("llama-long", "config", {"sliding_window": 4}),
        ("llama-long", "config", {"final_logit_softcapping": 30.0}),
        ("llama-long", "config", {"attn_logit_softcapping": 50.0}),
        ("llama-long", "config", {"is_causal": False}),
        ("llama-long", "config", {"rope_scaling": {"factor": 8.0}}),
        ("llama-long", "config", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt2", "config", {"is_causal": False}),
        ("gpt2", "config", {"attention_chunk_size": 8}),
        ("bert", "config", {"is_causal": True}),
        ("marian", "config", {"is_causal": False}),
        ("t5", "config", {"sliding_window": 4}),
        ("gpt2", "generation_config", {"eos_token_id": ["."]}),
        ("gpt2", "generation_config", {"temperature": -1}),
        ("gpt2", "generation_config", {"suppress_tokens": 3}),
        ("gpt2", "generation_config", {"repetition_penalty": 0}),
        ("gpt2", "config", {"min_length": -1}),
        ("t5", "generation_config", {"force_words_ids": [[5]]}),
        ("marian", "config", {"forced_decoder_ids": [[1, 5]]}),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused(base, file, settings, command, tmp_path):
    folder = edited(tmp_path / "model", base, **{file: settings})
    assert_refused(command("export", folder, tmp_path / "out"), f"{file}.json", *settings)


def test_settings_that_change_nothing_are_accepted_and_aliases_count(tmp_path):
    idle = {"sliding_window": 32, "is_causal": True, "final_logit_softcapping": None, "num_attention_heads": 4}
    assert tj.load(edited(tmp_path / "model", "gpt2", config=idle)).config.heads == 4


def test_a_folder_of_format_2_keeps_the_start_tokens_that_it_was_trained_with(command, tmp_path):
    for name in "greedy", "unigram start":
        command("export", variant(name, tmp_path), tmp_path / f"old {name}")
        (tmp_path / f"old {name}" / "conventions.json").unlink()
        record = read(tmp_path / f"old {name}", "model")
        old = {key: record[key] for key in ("model", "decode", "columns", "run")} | {"format": 2}
        (tmp_path / f"old {name}" / "model.json").write_text(json.dumps(old))
    decoder, translator = (tj.load(tmp_path / name).tokenizer for name in ("old greedy", "old unigram start"))
    assert (decoder.as_document([5]), decoder.for_new_run().as_document([5])) == ([0, 5, 0], [5, 0])
    assert (translator.as_source([5]), translator.for_new_run().as_source([5])) == ([5, 1], [0, 5, 1])


@pytest.mark.slow
def test_fine_tuning_keeps_what_the_model_brought(command, exported, tmp_path):
    folder, corpus = variant("end tokens", tmp_path), rows(tmp_path, *({"text": text} for text in TEXTS * 8))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"train.init_from": folder, "data.train": corpus, "data.val": corpus, "train.steps": 1}
    settings |= {"optimizer.learning_rate": 1e-9, "train.log_every": 1}
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    assert command("train", "--config", "finetune", "--workdir", tmp_path / "run", *overrides)[0] == 0
    loss = math.log(expected("end tokens")["perplexity"])
    assert metrics(tmp_path / "run", "val_loss")[-1][1] == pytest.approx(loss, rel=1e-4)
    again = exported(tmp_path / "run")
    assert (again / "chat_template.jinja").read_text() == TEMPLATE
    assert read(again, "generation_config").items() >= read(folder, "generation_config").items()
    for model in tj.load(tmp_path / "run"), tj.load(again):
        assert model.config.dropout == 0
        assert model.generate(TEXTS[:1]) == [expected("end tokens")["continuation"]]
