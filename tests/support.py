"""What many test files need: small models, small corpora and real processes."""

import contextlib
import functools
import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from transformer_jax.data import demo
from transformer_jax.engine import planning
from transformer_jax.inference.model import Model
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.model_io import load_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

ROOT = Path(__file__).parents[1]
MICRO = ROOT / "tests" / "micro_config.py"
FIXTURES = ROOT / "tests" / "fixtures"
MODERN = {"pre_norm": True, "norm": "rms", "positions": "rope", "activation": "silu", "gated": True, "use_bias": False}


def small_config(**fields):
    shape = {"width": 16, "heads": 4, "ff_width": 24, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 20}
    return ModelConfig(**shape | {"max_length": 64, "dtype": "float32"} | fields)


def random_params(config, seed=0, scale=0.4):
    """Every weight random, so that no gain or bias can be left out unnoticed."""
    return random_like(param_shapes(config), seed, scale)


def random_like(shapes, seed=0, scale=0.4):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, scale, x.shape).astype(np.float32), shapes)


@functools.cache
def tokenizer(mask=False):
    lines = [text for pair in demo.pairs("val") for text in pair]
    return SentencePieceTokenizer.train(lines, 700, sentences=not mask, mask=mask)


def random_model(**fields):
    pieces = tokenizer(fields.get("kind") == "encoder")
    config = small_config(**{"vocab_size": pieces.vocab_size} | fields)
    return Model(SavedModel(config, random_params(config), pieces))


def set_decoding_budget(monkeypatch, **sizes):
    monkeypatch.setitem(planning.BUDGETS, "cpu", planning.BUDGETS["cpu"]._replace(**sizes))


def write_corpus(folder):
    for name, pairs in {"train": demo.pairs("test"), "val": demo.pairs("val")[:5]}.items():
        for side, language in enumerate(("en", "de")):
            (folder / f"{name}.{language}").write_text("".join(pair[side] + "\n" for pair in pairs), encoding="utf-8")
    return folder


def write_foreign(folder):
    """Pairs whose targets have nothing in common with the demo's."""
    (folder / "foreign.tsv").write_text(f"The book.\t{'книга' * 5}\nThe lamp.\t{'лампа' * 5}\n", encoding="utf-8")
    return folder / "foreign.tsv"


def train_arguments(corpus, workdir, validate=False, **settings):
    """`train` on the micro recipe. Settings are written as train_steps=3."""
    data = {f"data_{name}": f"{corpus}/{name}.en,{corpus}/{name}.de" for name in ("train", "val")[: 1 + validate]}
    overrides = [f"--config.{key.replace('_', '.', 1)}={value}" for key, value in (data | settings).items()]
    return ["train", "--config", str(MICRO), "--workdir", str(workdir), *overrides]


def start(*arguments, devices=1, launcher=(), **options):
    """The command in a process of its own."""
    return subprocess.Popen(
        [*launcher, sys.executable, "-m", "transformer_jax", *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def metrics(workdir, key="loss"):
    path = Path(workdir) / "metrics.jsonl"
    records = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
    return [(record["step"], record[key]) for record in records if key in record]


def kept_steps(workdir):
    return sorted(int(path.name) for path in (Path(workdir) / "checkpoints").iterdir() if path.name.isdecimal())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_file(folder, base, *lines):
    """A user's config file that starts from a recipe or another file."""
    body = "".join(f"    {line}\n" for line in [f"config = recipe({str(base)!r})", *lines, "return config"])
    (folder / "mine.py").write_text(f"from transformer_jax.config import recipe\ndef get_config():\n{body}")
    return folder / "mine.py"


@contextlib.contextmanager
def on_message(beginning, action):
    """Calls `action` just before a command in this process logs a line with that beginning."""
    handle = logging.Logger.handle

    def watch(logger, record):
        if record.getMessage().startswith(beginning):
            action()
        handle(logger, record)

    with mock.patch.object(logging.Logger, "handle", watch):
        yield


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled in the block, or fetched from the cache on disk, on any thread."""
    names = []

    def record(event, _seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def assert_same_weights(name, other):
    assert_trees_close(load_model(name).params, load_model(other).params, rtol=0)


def assert_trees_close(actual, expected, **tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), actual, expected)


def assert_refused(result, *words):
    """One line, a non-zero status and no result."""
    status, out, err = result
    assert (status, out) == (1, "")
    assert "Traceback" not in err and err.count("error: ") == 1
    for word in words:
        assert str(word) in err.splitlines()[-1]
