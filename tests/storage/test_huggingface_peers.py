"""Real models and our exports, beside transformers and CTranslate2. PEER_PYTHON names a Python that has them."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import transformer_jax as tj
from tests.golden.own_models import CORPUS, OURS, TEXTS, logits, own_model
from transformer_jax.data import demo
from transformer_jax.storage import huggingface
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

PEER = os.environ.get("PEER_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with torch, transformers and ctranslate2"),
]

LINES = ["The house is wonderful, and it isn't far from the café.", "In 1969, three people flew to", "Thank you!"]
ANIMAL = "My favourite animal is the"
PREFIX = "translate English to German: "


@pytest.fixture
def ask_peers(tmp_path):
    def ask(folder, **request):
        script = Path(__file__).parents[1] / "golden" / "ask_peers.py"
        (tmp_path / "request.json").write_text(json.dumps(request))
        subprocess.run([PEER, script, folder, tmp_path / "request.json", tmp_path / "answer.pickle"], check=True)
        return pickle.loads((tmp_path / "answer.pickle").read_bytes())

    return ask


def model_inputs(model, texts):
    """The ids that our commands give the model."""
    tokenizer, kind = model.tokenizer, model.config.kind
    if kind == "encoder-decoder":
        return list(map(tokenizer.as_source, tokenizer.encode(list(map(tokenizer.clean_source, texts)))))
    start = [tokenizer.start_id] * (kind == "encoder" or tokenizer.prompts_need_start)
    return [start + ids + [tokenizer.end_id] * (kind == "encoder") for ids in tokenizer.encode(texts)]


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_real_models_give_the_logits_and_greedy_text_of_transformers(name, ask_peers):
    model = tj.load(f"hf:{name}", dtype="float32")
    kind = model.config.kind
    texts = [PREFIX + line for line in LINES] if kind == "encoder-decoder" else LINES
    search = {"num_beams": 1, "max_new_tokens": 16 if kind == "decoder" else 64}
    peer = ask_peers(huggingface.download(name), texts=texts, **({} if kind == "encoder" else {"generate": search}))

    assert model_inputs(model, texts) == peer["ids"]
    assert model.tokenizer.decode(peer["ids"]) == peer["decoded"]
    difference = np.abs(logits(model, peer["inputs"]) - peer["logits"]).max()
    print(f"{name}: logits up to {np.abs(peer['logits']).max():.0f} differ by at most {difference:.1e}")
    assert difference < 1e-3  # float32 rounding, on logits of up to 300
    if kind == "decoder":
        assert model.generate(LINES, max_tokens=16, temperature=0) == peer["generated"]
    if kind == "encoder-decoder":
        assert model.translate(LINES, beams=1, prefix=PREFIX) == peer["generated"]


@pytest.mark.parametrize("name", OURS)
def test_transformers_gives_our_ids_and_logits_for_our_exports(name, ask_peers, tmp_path):
    saved, folder = own_model(name), tmp_path / "export"
    folder.mkdir()
    huggingface.save(saved, folder)
    peer = ask_peers(folder, texts=TEXTS)

    assert model_inputs(saved, TEXTS) == peer["ids"]
    marian = name.startswith("marian")
    assert peer["decoded"] == list(map(saved.tokenizer.clean_source, TEXTS))
    if "decoder_input_ids" in peer["inputs"]:
        peer["inputs"]["decoder_input_ids"][0][0] = saved.config.start_token
    expected = peer["logits"][..., :-1] if marian else peer["logits"]  # less <pad>
    np.testing.assert_allclose(logits(saved, peer["inputs"]), expected, rtol=0, atol=1e-4)


def test_an_instruct_model_scores_as_in_transformers_and_keeps_its_chat_template(ask_peers, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = ["The river flows into the sea.", "She opened the window and looked outside."]
    rows.append("Water boils at one hundred degrees.")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    ours = tj.load(f"hf:{name}", dtype="float32").evaluate(str(tmp_path / "rows.jsonl"))["perplexity"]
    export_model(load_model(f"hf:{name}"), tmp_path / "export", "huggingface")
    peer = ask_peers(tmp_path / "export", texts=rows, score=True)
    print(f"perplexity {ours:.4f}, and in transformers {peer['perplexity']:.4f}")
    assert ours == pytest.approx(peer["perplexity"], rel=1e-4)
    assert peer["chat"].endswith(f"<|im_start|>user\n{rows[0]}<|im_end|>\n")


def test_any_of_a_list_of_end_tokens_stops_a_real_model_and_its_export(ask_peers, tmp_path):
    folder, prompts = shutil.copytree(huggingface.download("distilbert/distilgpt2"), tmp_path / "model"), [ANIMAL]
    (folder / "generation_config.json").write_text('{"eos_token_id": [50256, 13]}')
    assert tj.load(folder, dtype="float32").generate(prompts, temperature=0) == [" red fox."]
    export_model(load_model(folder), tmp_path / "export", "huggingface")
    assert ask_peers(tmp_path / "export", texts=prompts, generate={})["generated"] == [" red fox."]


def test_an_exported_t5_translates_a_long_unclean_sentence_as_we_do(ask_peers, tmp_path):
    saved = load_model("hf:google-t5/t5-small")
    fine_tuned = dataclasses.replace(saved, tokenizer=saved.tokenizer.for_new_run())
    export_model(fine_tuned, tmp_path / "export", "huggingface")
    line = (
        "The old wo\u00adman who lives near the river sells fresh bread, cheese and ap\u200bples at the market every "
    )
    line += "morning,\u00a0and her grandchildren help her to carry the heavy baskets home."
    model = tj.load(tmp_path / "export", dtype="float32")
    peer = ask_peers(tmp_path / "export", texts=[PREFIX + line], generate={"num_beams": 1})
    assert peer["ids"] == model_inputs(model, [PREFIX + line]) and model.tokenizer.unknown_id not in peer["ids"][0]
    assert peer["generated"] == model.translate([line], beams=1, prefix=PREFIX)
    assert len(peer["generated"][0].split()) > 20


@pytest.mark.parametrize("tokenizer", ["AutoTokenizer", "MarianTokenizer"])
def test_both_tokenizers_of_a_marian_export_read_language_tags_and_clean_sources(tokenizer, ask_peers, tmp_path):
    texts = [">>de<< The cat", ">>fr<<The\u00a0 cafe\u0301 s\u00adat."]
    pieces = SentencePieceTokenizer.train([*CORPUS, ">>de<< a", ">>fr<< a"], 330, sentences=True)
    saved = dataclasses.replace(own_model("marian"), tokenizer=pieces)
    export_model(saved, tmp_path / "export", "huggingface")
    assert ask_peers(tmp_path / "export", texts=texts, tokenizer=tokenizer)["ids"] == model_inputs(saved, texts)


def test_a_trained_base_model_translates_the_same_in_transformers_and_ctranslate2(ask_peers, tmp_path):
    settings = {
        "model": {
            "width": 64,
            "heads": 4,
            "ff_width": 128,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "vocab_size": 1000,
        },
        "data": {"train": "demo:train", "val": "demo:val"},
        "optimizer": {"warmup": 100, "learning_rate": 0.005},
        "train": {"steps": 400, "batch_tokens": 1024, "average": 1, "bleu_sentences": 0},
    }
    overrides = [f"--config.{part}.{key}={x}" for part, keys in settings.items() for key, x in keys.items()]
    run, folder = tmp_path / "run", tmp_path / "export"
    for command in (
        ["train", "--config", "base", "--workdir", run, *overrides],
        ["export", run, folder, "--format", "huggingface"],
    ):
        subprocess.run([sys.executable, "-m", "transformer_jax", *command], check=True)

    lines = [*(english for english, _ in demo.pairs("test")[:50]), "the child sees a naïve 🙂."]
    lines += [">>de<< " + lines[0], lines[0].replace(" ", "\u00a0 ").replace("e", "e\u00ad")]
    ours = tj.load(run, dtype="float32").translate(lines, beams=1)
    peer = ask_peers(folder, texts=lines, generate={"num_beams": 1}, ctranslate2={"beam_size": 1})
    assert len(set(ours)) > 40, "the model has learnt too little for a comparison to mean anything"
    assert ours[-1] == ours[0]
    assert peer["generated"] == ours
    assert peer["ctranslate2"] == ours
    assert tj.load(folder, dtype="float32").translate(lines, beams=1) == ours
