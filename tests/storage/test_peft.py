"""Adapters in PEFT's form, against its formula and, where PEER_PYTHON names a Python that has it, against PEFT."""

import dataclasses
import functools
import json
import logging
import os
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import transformer_jax as tj
from tests.support import ROOT, assert_trees_close, random_like, start
from tests.training.test_lora import lora_run
from tests.weights.test_low_rank import random_factors
from transformer_jax.data import demo
from transformer_jax.errors import InputError
from transformer_jax.storage import adapters
from transformer_jax.storage.huggingface import PeftFolder
from transformer_jax.storage.model_io import export_model, read_model
from transformer_jax.storage.saved import Adapter
from transformer_jax.tokenizers.direction import with_own_languages

GOLDEN = ROOT / "tests" / "golden"
ALL_GOLDEN = sorted({str(path.parent.relative_to(GOLDEN)) for path in GOLDEN.rglob("model*.safetensors")})
PEER = os.environ.get("PEER_PYTHON")
needs_peer = pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with torch, transformers and peft")
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@functools.cache
def adapted(name, targets=()):
    """A golden model with random factors, and a new head if it is a classifier."""
    base = read_model(GOLDEN / name)
    params = random_factors(base.params, targets)
    if base.config.labels:
        params["head"] = random_like(base.params["head"])
    adapter = Adapter(params, 0.25, adapters.record_base(name, base))
    paths = traverse_util.flatten_dict(base.params, sep="/")
    return dataclasses.replace(base, params=adapters.merged_params(base.params, adapter, paths), adapter=adapter)


def assert_same_model(actual, expected):
    as_float32 = functools.partial(traverse_util.path_aware_map, lambda _, x: np.asarray(x, np.float32))
    assert_trees_close(as_float32(actual.params), as_float32(expected.params), atol=2e-6)


def edit_config(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture(scope="module")
def llama_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    export_model(adapted("llama-tied"), folder, "peft")
    return folder


@pytest.fixture
def folder(llama_adapter, tmp_path):
    return shutil.copytree(llama_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(("name", "targets"), [("gpt2", ("query", "value", "down")), ("marian", ())])
def test_the_factors_in_their_layout_give_the_merged_tensors(tmp_path, name, targets):
    """GPT-2 joins three matrices in one tensor, and Marian reorders the width."""
    model = adapted(name, targets)
    export_model(model, tmp_path / "adapter", "peft")
    export_model(model, tmp_path / "merged", "huggingface")
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    factors = safetensors.numpy.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    tensors = safetensors.numpy.load_file(GOLDEN / name / "model.safetensors")
    for module in settings["target_modules"]:
        a, b = (factors[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
        assert len(a) == settings["rank_pattern"].get(module, settings["r"])
        update = settings["alpha_pattern"].get(module, settings["lora_alpha"]) / len(a) * b @ a
        tensors[f"{module}.weight"] += update.T if settings["fan_in_fan_out"] else update
    for key, tensor in safetensors.numpy.load_file(tmp_path / "merged" / "model.safetensors").items():
        np.testing.assert_allclose(tensor, tensors[key], atol=1e-6, err_msg=key)
    assert_same_model(read_model(tmp_path / "adapter"), model)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1, 2]},
        {"a_future_setting": 1},
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(folder, setting):
    edit_config(folder, **setting)
    with pytest.raises(InputError, match=f"{next(iter(setting))}=.* is not supported"):
        read_model(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{QUERY}.lora_A.weight": (3, 3)}, r"lora_A.weight has the shape \(3, 3\)"),
        ({f"{QUERY}.lora_magnitude_vector": (3,)}, "lora_magnitude_vector is not supported"),
        ({"base_model.model.lm_head.lora_A.weight": (3, 3)}, "LoRA on lm_head is not supported"),
        ({"base_model.model.model.embed_tokens.weight": (3, 3)}, "embeddings are tied"),
        ({"base_model.model.model.norm.weight": (3,)}, r"norm.weight has the shape \(3,\)"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(folder, tensors, message):
    path = folder / "adapter_model.safetensors"
    added = {name: np.zeros(shape, np.float32) for name, shape in tensors.items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | added, path)
    with pytest.raises(InputError, match=message):
        read_model(folder)


@pytest.mark.slow
def test_an_adapter_needs_its_own_base_and_safetensors(folder):
    with pytest.raises(InputError, match="has other weights"):
        read_model(folder, base=str(GOLDEN / "llama-long"))
    edit_config(folder, base_model_name_or_path=str(folder))
    with pytest.raises(InputError, match="its own base"):
        read_model(folder)
    edit_config(folder, base_model_name_or_path=None)
    with pytest.raises(InputError, match=r"does not name its base.*--base"):
        read_model(folder)
    assert_same_model(read_model(folder, base=str(GOLDEN / "llama-tied")), adapted("llama-tied"))
    (folder / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="is damaged"):
        read_model(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match="Other formats are not read"):
        read_model(folder)


def test_an_adapter_on_the_hub_finds_its_base_there_at_its_revision(folder, monkeypatch):
    edit_config(folder, base_model_name_or_path="some/base", revision="v1")
    served = {("some/adapter", None): folder, ("some/base", "v1"): GOLDEN / "llama-tied"}
    served["some/base", "llama-tied"] = GOLDEN / "llama-tied"  # the shards are fetched by commit

    def download_file(name, filename, revision):
        if not (served[name, revision] / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return served[name, revision] / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: served[name, revision])
    model = read_model("hf:some/adapter")
    assert_same_model(model, adapted("llama-tied"))
    assert model.adapter.base.place == "hf:some/base@llama-tied"  # a snapshot's folder is named for its commit


def test_an_adapter_that_names_no_base_asks_the_hub_for_none(folder):
    edit_config(folder, base_model_name_or_path=None)
    assert not PeftFolder(folder).base_record(is_download=True).place


@pytest.mark.slow
def test_an_adapter_may_bring_a_tokenizer_with_the_token_that_its_family_has_no_row_for(tmp_path):
    export_model(adapted("gemma3"), tmp_path, "peft")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(GOLDEN / "gemma3" / name, tmp_path)
    assert read_model(tmp_path).tokenizer.vocab_size == adapted("gemma3").config.vocab_size


@pytest.mark.slow
def test_an_adapter_reads_its_sources_as_its_run_did(tmp_path, caplog):
    model = adapted("nllb")
    tokenizer = with_own_languages(model.tokenizer.for_new_run(), "eng_Latn", "deu_Latn")
    export_model(dataclasses.replace(model, tokenizer=tokenizer), tmp_path, "peft")
    with caplog.at_level(logging.INFO, "transformer_jax"):
        loaded = read_model(tmp_path).tokenizer
    assert loaded.conventions == tokenizer.conventions
    assert loaded.clean_source("soft\u00adware") == "software"
    assert "learns" not in caplog.text


def test_an_adapter_beside_a_whole_model_is_not_left_out_in_silence(folder, caplog):
    shutil.copytree(GOLDEN / "llama-tied", folder, dirs_exist_ok=True)
    assert read_model(folder).adapter is None
    assert "The adapter is not applied" in caplog.text


@pytest.mark.slow
def test_a_new_classifier_that_saved_no_pooler_takes_that_in_the_files_of_its_base(tmp_path):
    base = GOLDEN / "encoders" / "bert-headless"
    pooler = safetensors.numpy.load_file(base / "model.safetensors")["pooler.dense.weight"]
    width = len(pooler)
    shapes = {
        "bert.encoder.layer.0.attention.self.query.lora_A.weight": (2, width),
        "bert.encoder.layer.0.attention.self.query.lora_B.weight": (width, 2),
        "classifier.weight": (3, width),
        "classifier.bias": (3,),
    }
    tensors = {f"base_model.model.{name}": np.ones(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"task_type": "SEQ_CLS", "r": 2}')
    np.testing.assert_array_equal(read_model(tmp_path, base=str(base)).params["head"]["pooler"]["kernel"], pooler.T)

    export_model(read_model(base), tmp_path / "no_pooler", "huggingface")
    with pytest.raises(InputError, match=r"its head needs bert\.pooler"):
        read_model(tmp_path, base=str(tmp_path / "no_pooler"))


def ask_peft(jobs, tmp_path):
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run([PEER, GOLDEN / "ask_peft.py", tmp_path / "jobs.json"], check=True)


def merge_with_peft(jobs, tmp_path):
    """The model that PEFT merges for each job, with the tokenizer of its base."""
    for number, job in enumerate(jobs):
        job["merged"] = str(tmp_path / f"merged{number}")
        job["base"] = str(GOLDEN / job["base"])
        [architecture] = json.loads(Path(job["base"], "config.json").read_text())["architectures"]
        job.setdefault("model_class", architecture)
        shutil.copytree(job["base"], job["merged"], ignore=shutil.ignore_patterns("model*.safetensors*"))
    ask_peft(jobs, tmp_path)
    return [read_model(job["merged"]) for job in jobs]


@pytest.mark.slow
@needs_peer
def test_peft_loads_our_adapter_for_every_family(tmp_path):
    for name in ALL_GOLDEN:
        export_model(adapted(name), tmp_path / name, "peft")
    merged = merge_with_peft([{"base": name, "adapter": str(tmp_path / name)} for name in ALL_GOLDEN], tmp_path)
    for name, theirs in zip(ALL_GOLDEN, merged, strict=True):
        assert_same_model(theirs, adapted(name))
        assert_same_model(read_model(tmp_path / name), adapted(name))


@pytest.mark.slow
@needs_peer
def test_we_load_pefts_adapters(tmp_path):
    patterns = {"rank_pattern": {"layers.1.mlp.up_proj": 5, "v_proj": 1}, "alpha_pattern": {r".*\.0\..*q_proj": 11}}
    cases = [
        ("gpt2", {"fan_in_fan_out": True, "modules_to_save": ["ln_f", "h.1.mlp.c_fc"]}),
        ("llama-tied", {"target_modules": "all-linear", "use_rslora": True, **patterns}),
        ("llama-long", {"layers_to_transform": [1], "modules_to_save": ["lm_head", "embed_tokens"]}),
        ("marian", {"target_modules": ["q_proj", "out_proj", "fc1"], "modules_to_save": ["fc2"]}),
        ("t5", {"task_type": "SEQ_2_SEQ_LM"}),
        ("bert", {"target_modules": ["dense", "key"]}),
        ("gemma3-images", {"target_modules": ["q_proj", "down_proj"]}),
        ("encoders/bert-headless", {"task_type": "FEATURE_EXTRACTION"}),
        ("encoders/bert-classifier", {"task_type": "SEQ_CLS"}),
    ]
    jobs = [
        {"base": name, "adapter": str(tmp_path / name), "lora": {"r": 3, "lora_alpha": 5, **settings}}
        for name, settings in cases
    ]
    for name, model_class in ("roberta", "Roberta"), ("distilbert", "DistilBert"):  # with a new head
        lora = {"task_type": "SEQ_CLS", "target_modules": "all-linear"}
        job = {"base": f"encoders/{name}", "adapter": str(tmp_path / name), "lora": lora, "options": {"num_labels": 3}}
        jobs.append(job | {"model_class": f"{model_class}ForSequenceClassification"})
    lora = {"task_type": "SEQ_CLS"}  # it saves no pooler, and takes that of the base's files
    job = {"base": "encoders/bert-headless", "adapter": str(tmp_path / "pooled"), "lora": lora}
    jobs.append(job | {"model_class": "BertForSequenceClassification"})
    for job, theirs in zip(jobs, merge_with_peft(jobs, tmp_path), strict=True):
        assert_same_model(read_model(job["adapter"]), theirs)


@pytest.mark.slow
@needs_peer
def test_a_classifier_trains_its_new_head_whole_and_takes_it_to_peft(command, tmp_path):
    """PEFT lacks the pooler of BERT's masked model too, so the adapter must bring it."""
    rows = [f"the {word} sat on the mat,{word}\n" for word in ("cat", "dog", "man") * 30]
    (tmp_path / "texts.csv").write_text("".join(["text,animal\n", *rows]))
    run, adapter = tmp_path / "run", tmp_path / "adapter"
    settings = {"data_label": "animal", "data_max_length": 32}
    for steps in 2, 4:
        status, _, err = command(*lora_run(run, GOLDEN / "bert", tmp_path / "texts.csv", train_steps=steps, **settings))
        assert status == 0, err
    earlier, ours = read_model(f"{run}@2"), read_model(run)
    assert not np.allclose(earlier.params["head"]["classes"], ours.params["head"]["classes"])
    assert not np.allclose(earlier.params["head"]["pooler"]["kernel"], ours.params["head"]["pooler"]["kernel"])

    export_model(ours, adapter, "peft")
    assert tj.load(adapter).classify(["the cat"]) == [pytest.approx(tj.load(run).classify(["the cat"])[0], abs=1e-5)]
    job = {"base": "bert", "adapter": str(adapter), "model_class": "BertForSequenceClassification"}
    [theirs] = merge_with_peft([job | {"options": {"num_labels": 3}}], tmp_path)
    assert_same_model(theirs, ours)


@pytest.mark.slow
@needs_peer
def test_a_real_model_learns_a_style_and_peft_gives_the_same_replies(command, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with (tmp_path / "chats.jsonl").open("w") as file:
        for sentence, _ in demo.pairs("test"):
            answer = f"Ahoy, matey! {sentence} Arr!"
            messages = [{"role": "user", "content": sentence}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    run = tmp_path / "run"
    settings = {"train.init_from": f"hf:{name}", "train.lora_rank": 8, "data.train": file.name, "train.steps": 20}
    settings |= {"data.max_length": 96, "train.batch_tokens": 768}
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    training = start("train", "--config", "finetune", "--workdir", run, *overrides)  # on one device
    _, err = training.communicate()
    assert training.returncode == 0, err
    assert command("export", run, tmp_path / "adapter", "--format", "peft")[0] == 0

    prompts = "The weather is lovely today.", "My cat sleeps on the sofa.", "What is the capital of France?"
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    model = tj.load(run)
    replies = [model.chat(messages, max_tokens=30, temperature=0) for messages in chats]
    print(err, replies)  # for pytest -rP
    assert all(reply.startswith("Ahoy, matey! ") and reply.endswith(" Arr!") for reply in replies), replies
    job = {"base": name, "model_class": "AutoModelForCausalLM", "adapter": str(tmp_path / "adapter"), "chats": chats}
    ask_peft([job | {"max_tokens": 30, "replies": str(tmp_path / "replies.json")}], tmp_path)
    assert json.loads((tmp_path / "replies.json").read_text()) == replies
