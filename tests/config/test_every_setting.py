"""A setting works or is refused: each is changed, under each command and kind of model, and must show.

The schema drives this, so a new setting fails here until it has a case.
"""

import dataclasses
import fnmatch
import json
import os
import shutil

import jax
import jax.numpy as jnp
import pytest

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    MICRO,
    ROOT,
    assert_refused,
    config_file,
    kept_steps,
    small_config,
    train_arguments,
)
from transformer_jax.config.schema import SETTING_TYPES
from transformer_jax.data import demo
from transformer_jax.kernels.tuning import Tuner
from transformer_jax.layers.layer_config import LayerConfig

TRANSLATOR, DECODER, ENCODER = MODELS = "encoder-decoder", "decoder", "encoder"
COMMANDS = "train", "plan", "benchmark train", "benchmark decode"
BASE = FIXTURES / "format2" / "run"


@dataclasses.dataclass(frozen=True)
class Case:
    """A value that differs from the micro recipe's, and where `train` shows the difference."""

    value: object
    given: dict = dataclasses.field(default_factory=dict)  # other settings, on both sides of the comparison
    seen_in: str = "step"  # its traced program and its tokens; or a whole "run"; or a finished run's "translations"
    kinds: tuple = MODELS  # those for which it must work. The others must refuse it


VALIDATED = {"data.val": "val.tsv", "train.eval_every": 3}
UNDECODED = VALIDATED | {"train.bleu_sentences": 0}
RELATIVE = {"model.positions": "relative"}
EXPERTS = {"model.experts": 4}
YARN = {
    "model.positions": "rope",
    "model.rope_scaling": "yarn",
    "model.rope_factor": 4,
    "model.rope_original_length": 32,
}
CLASSIFIER = {"model.head": "classifier", "model.labels": "no,yes", "data.train": "labelled.tsv", "data.columns": "1"}
FINE_TUNED = {"config": "finetune", "train.init_from": BASE}
PARENT = FIXTURES / "format3" / "run"
BRANCHED = {"data.train": PARENT.parent / "pairs.tsv", "data.columns": "2,3", "data.header": True, "train.steps": 1001}
BRANCHED |= {"data.val": 0.05, "train.bleu_sentences": 0}
BRANCHED |= {"model.width": 24, "model.vocab_size": 500, "train.log_every": 1001, "train.checkpoint_every": 1001}
LORA = FINE_TUNED | {"train.lora_rank": 2}
ON_A_GPU = {"model.width": 128, "model.dtype": "bfloat16", "model.attention": "xla", "kernels.tune": False}

CASES = {
    "model.kind": Case(None),  # the next kind
    "model.vocab_size": Case(400),
    "model.max_length": Case(40),
    "model.encoder_layers": Case(2, kinds=(TRANSLATOR, ENCODER)),
    "model.decoder_layers": Case(2, kinds=(TRANSLATOR, DECODER)),
    "model.width": Case(32),
    "model.ff_width": Case(16),
    "model.heads": Case(4),
    "model.kv_heads": Case(1),
    "model.head_dim": Case(4),
    "model.attention_scale": Case(0.5),
    "model.window": Case(4),
    "model.window_pattern": Case("wf", {"model.window": 4, "layers": 2}),
    "model.activation": Case("gelu"),
    "model.gated": Case(True),
    "model.experts": Case(4),
    "model.experts_per_token": Case(3, EXPERTS),
    "model.normalize_gates": Case(False, EXPERTS),
    "model.balancing_loss": Case(0.5, EXPERTS),
    "model.norm": Case("layer"),
    "model.norm_epsilon": Case(0.01),
    "model.pre_norm": Case(False),
    "model.positions": Case("rope"),
    "model.rope_base": Case(100.0, {"model.positions": "rope"}),
    "model.rope_scaling": Case("llama3", YARN),
    "model.rope_factor": Case(2.0, YARN),
    "model.rope_original_length": Case(1000, YARN),
    "model.rope_slow_turns": Case(0.01, YARN),
    "model.rope_fast_turns": Case(0.5, YARN | {"model.rope_slow_turns": 0.01}),
    "model.rope_gain": Case(2.0, YARN),
    "model.window_rope_base": Case(100.0, {"model.positions": "rope", "model.window": 4}),
    "model.sinusoid_base": Case(100.0),
    "model.first_position": Case(2),
    "model.separate_positions": Case(True, {"model.positions": "learned"}, kinds=(TRANSLATOR,)),
    "model.qk_norm": Case(True),
    "model.qkv_bias": Case(True),
    "model.output_norm": Case(True),
    "model.attention_soft_cap": Case(5.0),
    "model.logit_soft_cap": Case(5.0),
    "model.relative_buckets": Case(8, RELATIVE),
    "model.relative_max_distance": Case(20, RELATIVE),
    "model.use_bias": Case(True),
    "model.zero_outputs": Case(True, seen_in="run"),
    "model.dropout": Case(0.3),
    "model.attention_dropout": Case(0.2),
    "model.scale_embeddings": Case(False),
    "model.tie_embeddings": Case(False),
    "model.embedding_norm": Case(True),
    "model.token_types": Case(2),
    "model.head": Case("transform"),
    "model.output_bias": Case(True),
    "model.labels": Case("no,yes,maybe", CLASSIFIER, kinds=(ENCODER,)),
    "model.problem_type": Case("multi_label", kinds=()),  # an import may have it, but it cannot be trained
    "model.classifier_activation": Case("relu", CLASSIFIER, kinds=(ENCODER,)),
    "model.start_token": Case(1, seen_in="run", kinds=(TRANSLATOR,)),
    "model.dtype": Case("bfloat16", {"model.dtype": "float32"}),
    "model.attention": Case("pallas", {"interpreter": "tpu", "kernels.tune": False, "model.attention": "xla"}),
    "model.row_kernels": Case(False, ON_A_GPU | {"interpreter": "gpu"}),
    "model.remat": Case("full"),
    "model.scan_layers": Case(True, {"layers": 2}),
    "data.train": Case("val.tsv"),
    "data.val": Case(0.1, {"train.bleu_sentences": 0}, "run"),
    "data.prefix": Case("<2de> ", kinds=(TRANSLATOR,)),
    "data.columns": Case(None),  # the other side first
    "data.label": Case("2", {"data.train": "labelled.tsv", "data.columns": "1"}, kinds=(ENCODER,)),
    "data.header": Case(True),
    "data.encoding": Case("latin-1"),
    "data.max_length": Case(40),
    "data.tokenizer": Case(BASE, kinds=(TRANSLATOR, DECODER)),  # it has no mask token
    "data.symbols": Case("Why?,<b>"),
    "data.segmentations": Case(2, seen_in="run", kinds=(TRANSLATOR,)),
    "data.cache": Case("cache"),  # the run then holds no tokens
    "data.source_language": Case("en", kinds=()),  # these two need a multilingual base: see test_languages.py
    "data.target_language": Case("de", kinds=()),
    "optimizer.name": Case("muon"),
    "optimizer.schedule": Case("cosine"),
    "optimizer.learning_rate": Case(0.5),
    "optimizer.embedding_rate": Case(0.5),
    "optimizer.warmup": Case(3),
    "optimizer.beta1": Case(0.5),
    "optimizer.beta2": Case(0.5),
    "optimizer.epsilon": Case(0.01),
    "optimizer.weight_decay": Case(0.1, {"optimizer.name": "adamw"}),
    "optimizer.clip": Case(0.5),
    "train.steps": Case(4, {"optimizer.schedule": "trapezoid"}),
    "train.epochs": Case(3, {"optimizer.schedule": "trapezoid", "train.steps": "none"}),
    "train.min_steps": Case(50, {"optimizer.schedule": "trapezoid", "train.steps": "none", "data.val": ""}),
    "train.batch_tokens": Case(2048),
    "train.accumulate": Case(2, {"mesh.tensor": 2}),
    "train.seed": Case(5),
    "train.embedding_init": Case("corpus", seen_in="run", kinds=(TRANSLATOR,)),
    "train.init_from": Case(BASE, {"config": "tiny"}, kinds=(TRANSLATOR,)),
    "train.branch_from": Case(f"{PARENT}@1000", BRANCHED, "run", (TRANSLATOR,)),
    "train.lora_rank": Case(2, FINE_TUNED, kinds=(TRANSLATOR,)),
    "train.lora_alpha": Case(1, LORA, kinds=(TRANSLATOR,)),
    "train.lora_targets": Case("query", LORA, kinds=(TRANSLATOR,)),
    "train.label_smoothing": Case(0.3),
    "train.rdrop": Case(1),
    "train.mask_rate": Case(0.5, kinds=(ENCODER,)),
    "train.log_every": Case(3, seen_in="run"),
    "train.eval_every": Case(2, UNDECODED, "run"),
    "train.bleu_sentences": Case(2, VALIDATED, "run", (TRANSLATOR,)),
    "train.bleu_tokenizer": Case("char", VALIDATED | {"train.steps": 30}, "run", (TRANSLATOR,)),
    "train.patience": Case(1, UNDECODED | {"optimizer.learning_rate": 1e-30, "train.steps": 9}, "run"),
    "train.checkpoint_every": Case(3, seen_in="run"),
    "train.keep_checkpoints": Case(1, seen_in="run"),
    "train.average": Case(2, seen_in="run"),
    "train.profile": Case("2-3", seen_in="run"),
    "decode.beams": Case(1, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.alpha": Case(8, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.extra_length": Case(0, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.lookahead": Case(0, {"decode.alpha": 8}, "translations", (TRANSLATOR,)),
    "decode.split_sentences": Case(True, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.max_tokens": Case(3, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.min_tokens": Case(20, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.no_repeat_ngram_size": Case(1, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.repetition_penalty": Case(1000, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.length_penalty": Case(8, seen_in="translations", kinds=(TRANSLATOR,)),
    "decode.early_stopping": Case("never", {"decode.length_penalty": 8}, "translations", (TRANSLATOR,)),
    "mesh.data": Case(2, {"mesh.data": 4, "mesh.fsdp": -1}),
    "mesh.fsdp": Case(2),
    "mesh.tensor": Case(2),
    "mesh.context": Case(2),
    "mesh.expert": Case(2, EXPERTS),
    "kernels.tune": Case(False),
    "kernels.repeatable": Case(True),
}


OF_A_RUN = "data.* decode.* train.epochs train.*_every train.bleu_* train.patience train.keep_checkpoints train.average"
OF_A_RUN += " train.branch_from train.profile train.min_steps train.embedding_init"
REFUSED = {
    "train": [],
    "plan": [*OF_A_RUN.split(), "model.start_token", "model.zero_outputs", "model.attention", "*kernels*"],
    "benchmark train": [*OF_A_RUN.split(), "model.start_token", "model.zero_outputs"],
    "benchmark decode": [
        *("data.*", "optimizer.*", "train.*", "decode.extra_length", "decode.split_sentences", "kernels.repeatable"),
        *("model.*dropout", "model.zero_outputs", "model.remat", "model.row_kernels", "model.scan_layers"),
        *("model.balancing_loss", "decode.max_tokens"),
    ],
}
EXCEPTIONS = [
    ("plan", "data.max_length"),
    ("benchmark train", "data.max_length"),
    ("benchmark decode", "train.init_from"),
]


def test_every_setting_has_a_case():
    assert CASES.keys() == SETTING_TYPES.keys()


class Seen(BaseException):
    """Ends a command once it has shown what it would compute."""


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    long_pair = "Why?", "weil " * 50
    for name, pairs in {"train": [*demo.pairs("test"), long_pair], "val": demo.pairs("val")[:20]}.items():
        (folder / f"{name}.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in pairs), encoding="utf-8")
    labelled = [f"{en}\t{'yes' if 'the' in en else 'no'}\n" for en, _ in demo.pairs("test")]
    (folder / "labelled.tsv").write_text("".join(labelled), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def baselines():
    return {}


@pytest.fixture
def observe(command, texts, tmp_path, monkeypatch):
    """What a command does under some settings: anything that can be compared, or else its one-line refusal."""
    monkeypatch.chdir(texts)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `plan` changes it

    def observe(name, settings, seen_in):
        settings, run, seen = dict(settings), tmp_path / "run", []
        shutil.rmtree(run, ignore_errors=True)
        os.environ["TRANSFORMER_JAX_INTERPRET"] = settings.pop("interpreter", "")
        arguments = [*name.split(), "--config", settings.pop("config", MICRO)]
        if name == "train" and seen_in == "translations" and settings["model.kind"] == TRANSLATOR:
            shutil.copytree(BASE, run)
            arguments = ["train", f"--config.data.train={BASE.parent}/pairs.tsv", "--config.train.steps=1000"]
            settings = {key: value for key, value in settings.items() if key.startswith("decode.")}
        arguments += {"train": ["--workdir", run], "plan": ["--devices", 8]}.get(name, [])

        def see_step(traced, *_, **__):
            seen.extend([str(traced.jaxpr), repr(traced.jaxpr.consts), str(jax.sharding.get_abstract_mesh())])
            raise Seen

        def see_tuner(tuner, *arguments, initialise=Tuner.__init__, **options):
            initialise(tuner, *arguments, **options)
            seen.append((tuner.tune, tuner.repeatable))  # on a CPU there is no kernel for them to act on

        def see_model(model, *_, **__):
            seen.extend([model.config, model.decode, model.mesh.shape])
            raise Seen

        with monkeypatch.context() as patch:
            patch.setattr(Tuner, "__init__", see_tuner)
            if name == "benchmark decode":
                patch.setattr(tj.Model, "translate", see_model)
                patch.setattr(tj.Model, "generate", see_model)
            elif seen_in == "step" or name != "train":
                patch.setattr(jax.stages.Traced, "lower", see_step)
            try:
                result = command(*arguments, *(f"--config.{key}={value}" for key, value in settings.items()))
            except Seen:
                return [*seen, *(path.read_bytes() for path in run.glob("tokens/*.tokens"))]
        if result[0]:
            assert_refused(result)
            return result[2].splitlines()[-1]
        if seen_in == "translations":
            sources = [source for source, _ in demo.pairs("val")[:20]]
            return tj.load(run).translate([*sources, " ".join(sources[:2])])
        records = [json.loads(line) | {"tokens_per_second": 0} for line in (run / "metrics.jsonl").open()]
        return [records, kept_steps(run), (run / "params.safetensors").read_bytes(), any(run.rglob("*.xplane.pb"))]

    return observe


def before_and_after(name, kind, key):
    case = CASES[key]
    before = {"model.kind": kind} | (case.given if kind in case.kinds else {})
    if layers := before.pop("layers", None):
        before |= {f"model.{stack}_layers": layers for stack in kind.split("-")}
    if name == "train":
        before = {"data.train": "train.tsv", "data.columns": "2" if kind == ENCODER else "1,2"} | before
    else:  # what serves only to show a setting in a run
        needed = ["decode.length_penalty"] if name == "benchmark decode" else []
        before = {k: v for k, v in before.items() if case.seen_in == "step" or k == "model.kind" or k in needed}
    if name == "benchmark decode":
        before = {k: v for k, v in before.items() if not k.startswith(("optimizer.", "train."))}
    if name == "plan":
        before.pop("kernels.tune", None)
    if key == "train.init_from" or "train.init_from" in before:
        del before["model.kind"]
    values = {
        "model.kind": DECODER if kind != DECODER else TRANSLATOR,
        "data.columns": "1" if kind == ENCODER else "2,1",
    }
    return before, before | {key: values.get(key, case.value)}


# The optimizer, the folder and the mesh know nothing of a model's kind, so one kind stands for all.
BY_KIND = [
    key
    for key, case in CASES.items()
    if key.startswith(("model.", "data.")) or key in ("train.label_smoothing", "train.rdrop") or case.kinds != MODELS
    if key != "train.init_from"  # it decides the kind
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "key"),
    [
        *((name, TRANSLATOR, key) for name in COMMANDS for key in CASES),
        *(("train", kind, key) for kind in (DECODER, ENCODER) for key in BY_KIND),
    ],
)
def test_a_setting_has_an_effect_or_is_refused(observe, baselines, name, kind, key):
    case = CASES[key]
    before, after = before_and_after(name, kind, key)
    changed = observe(name, after, case.seen_in)
    is_refused = kind not in case.kinds or any(fnmatch.fnmatch(key, pattern) for pattern in REFUSED[name])
    assert isinstance(changed, str) == (is_refused and (name, key) not in EXCEPTIONS), str(changed)[:200]
    if isinstance(changed, str):
        assert key in changed
        return
    identity = name, case.seen_in if name == "train" else "step", str(before)
    if identity not in baselines:
        baselines[identity] = observe(name, before, case.seen_in)
    assert not isinstance(baselines[identity], str), baselines[identity]
    has_an_effect = changed != baselines[identity]  # too long for pytest to show
    assert has_an_effect


# A block is one layer, with nothing to arrange in a pattern or a loop. The kernels' cases need an interpreter.
NOT_OF_A_BLOCK = {"window_pattern", "scan_layers", "attention", "row_kernels"}


@pytest.mark.slow
@pytest.mark.parametrize("field", sorted({field.name for field in dataclasses.fields(LayerConfig)} - NOT_OF_A_BLOCK))
def test_a_setting_has_an_effect_on_a_block(field):
    def program(**fields):
        block = tj.Block(small_config(**{"norm": "rms", "heads": 2, "pre_norm": True, "use_bias": False} | fields))

        def gradient(x):
            variables = block.init(jax.random.key(0), x)
            seeds = tj.dropout_seeds(jax.random.key(1), 1)
            return jax.grad(lambda x: block.apply(variables, x, dropout_seeds=seeds).sum())(x)

        traced = jax.make_jaxpr(gradient)(jnp.ones((1, 32, block.config.width)))
        return str(traced), repr(traced.consts)

    case = CASES[f"model.{field}"]
    given = {key.removeprefix("model."): value for key, value in case.given.items()}
    has_an_effect = program(**given) != program(**given | {field: case.value})
    assert has_an_effect


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_kind": "decoder", "decode_beams": 3}, "for a translator"),
        ({"model_kind": "encoder", "model_decoder_layers": 3}, "an encoder alone"),
        ({"train_mask_rate": 0.3}, "model.kind=encoder"),
        ({"model_rope_base": 500}, "model.positions=rope"),
        ({"mesh_expert": 2}, "needs model.experts"),
        ({"model_relative_buckets": 8}, "model.positions=relative"),
        ({"model_window_pattern": "wf"}, "needs model.window"),
        ({"model_window_pattern": "fw", "model_window": 4}, "marks no layer"),
        ({"data_max_length": 65}, "lower than the model's"),
        ({"train_steps": 3, "train_epochs": 2}, "train.steps overrides"),
        ({"model_dropout": 0, "train_rdrop": 1}, "model.dropout above 0"),
        ({"train_patience": 2}, "without data.val"),
        ({"train_eval_every": 2}, "without data.val"),
        ({"data_val": 0.1, "train_bleu_sentences": 0, "train_bleu_tokenizer": "zh"}, "translates nothing"),
    ],
)
def test_a_setting_that_another_makes_meaningless_is_refused(command, corpus, tmp_path, settings, reason):
    key = list(settings)[-1].replace("_", ".", 1)
    assert_refused(command(*train_arguments(corpus, tmp_path / "run", **settings)), key, reason)
    assert not (tmp_path / "run").exists()


def test_a_config_files_meaningless_setting_is_refused_too(command, tmp_path):
    config = config_file(tmp_path, "demo", "config.model.relative_buckets = 8")
    assert_refused(command("train", "--config", config, "--workdir", tmp_path / "run"), "model.relative_buckets=8")


@pytest.mark.parametrize("name", ["tiny", "small", "quick", "lm_tiny", "mlm_tiny", "finetune", "gpt2", "bert"])
def test_a_copy_of_a_recipe_is_not_refused(command, tmp_path, name):
    added = "    config.data.train = 'missing.tsv'\n    config.train.steps = 5\n    return config"
    (tmp_path / "copy.py").write_text((ROOT / "configs" / f"{name}.py").read_text().replace("    return config", added))
    assert_refused(command("train", "--config", tmp_path / "copy.py", "--workdir", tmp_path / "run"), "no such file")
