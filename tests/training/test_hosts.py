"""Real processes on loopback, with real signals."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support import (
    MICRO,
    assert_same_weights,
    finish,
    free_port,
    kept_steps,
    metrics,
    start,
    train_arguments,
    write_foreign,
)
from transformer_jax.storage.run import RunFolder

STEPS = 60


def arguments(corpus, run, **settings):
    return train_arguments(
        corpus, run, validate=True, **{"train_steps": STEPS, "train_checkpoint_every": 10} | settings
    )


def wait_until(condition, *processes):
    deadline = time.monotonic() + 240
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def two_hosts():
    started = []

    def start_both(*command, devices=2, launcher=()):
        cluster = "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"
        started.extend(start(*command, *cluster, i, devices=devices, launcher=launcher) for i in range(2))
        return started[-2:]

    yield start_both
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def uninterrupted(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    finish(start(*arguments(corpus, run)))
    return run


def assert_same_run(run, expected):
    for key in "loss", "val_loss", "val_tokens", "val_sentences":
        np.testing.assert_allclose(metrics(run, key), metrics(expected, key), rtol=1e-4)


def test_two_hosts_are_stopped_then_killed_and_one_finishes(corpus, tmp_path, uninterrupted, two_hosts):
    command = arguments(corpus, tmp_path, mesh_fsdp=2)
    both = two_hosts(*command)
    wait_until(lambda: len(metrics(tmp_path)) >= 3, *both)
    both[1].terminate()  # one host's signal stops them all
    err, other_err = (finish(process, 128 + signal.SIGTERM)[1] for process in both)
    stopped = RunFolder(tmp_path).steps()[-1]
    assert f"Stopping at step {stopped}," in err and "Training for" not in other_err

    both = two_hosts(*command)
    wait_until(lambda: len(metrics(tmp_path)) >= stopped + 12, *both)
    for process in both:
        process.kill()
        finish(process, -signal.SIGKILL)
    assert "resuming after step" in finish(start(*arguments(corpus, tmp_path)))[1]
    assert_same_run(tmp_path, uninterrupted)


@pytest.mark.slow
def test_two_hosts_validate_each_example_once(corpus, tmp_path, uninterrupted, two_hosts):
    for process in two_hosts(*arguments(corpus, tmp_path, mesh_fsdp=2)):
        finish(process)
    assert_same_run(tmp_path, uninterrupted)
    assert metrics(tmp_path, "val_bleu")[0][1] == pytest.approx(metrics(uninterrupted, "val_bleu")[0][1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoder-decoder", "decoder"])
def test_two_hosts_benchmark_decoding_together(two_hosts, kind):
    settings = f"--config.model.kind={kind}", "--config.mesh.tensor=2"
    both = two_hosts("benchmark", "decode", "--config", MICRO, *settings, "--batch", 4, "--json")
    first, second = (finish(process)[0] for process in both)
    assert json.loads(first)[0]["device"] == "4 x cpu" and not second


def test_ctrl_c_saves_and_a_new_process_goes_on_bitwise(corpus, tmp_path, uninterrupted):
    process = start(*arguments(corpus, tmp_path))
    wait_until(lambda: len(metrics(tmp_path)) >= 3, process)
    process.send_signal(signal.SIGINT)
    assert "with a checkpoint" in finish(process, 128 + signal.SIGINT)[1]
    finish(start(*arguments(corpus, tmp_path)))
    assert metrics(tmp_path) == metrics(uninterrupted)
    assert (tmp_path / "params.safetensors").read_bytes() == (uninterrupted / "params.safetensors").read_bytes()


@pytest.mark.slow
def test_two_hosts_agree_on_the_best_step_and_on_patience_across_a_kill(corpus, tmp_path, two_hosts):
    settings = {"train_steps": 400, "train_eval_every": 3, "train_checkpoint_every": 4, "train_keep_checkpoints": 1}
    settings |= {"data_val": write_foreign(tmp_path), "train_bleu_sentences": 0, "train_patience": 12}
    alone, shared = tmp_path / "alone", tmp_path / "shared [2]"
    finish(start(*train_arguments(corpus, alone, **settings)))
    both = two_hosts(*train_arguments(corpus, shared, mesh_fsdp=2, **settings))
    wait_until(lambda: len(metrics(shared)) >= 14, *both)
    for process in both:
        process.kill()
        finish(process, -signal.SIGKILL)
    err, _ = (finish(process)[1] for process in two_hosts("train", "--workdir", shared))
    best, _ = min(metrics(alone, "val_loss"), key=lambda point: point[1])
    assert "resuming after step" in err and f"Stopping early at step {best + 36}" in err
    assert kept_steps(shared) == kept_steps(alone) == [best, best + 36]
    assert_same_weights(shared, f"{shared}@{best}")


@pytest.mark.slow
def test_a_write_that_fails_on_the_first_host_ends_both(corpus, tmp_path, two_hosts):
    first, second = both = two_hosts(*train_arguments(corpus, tmp_path, train_steps=10_000, train_checkpoint_every=500))
    wait_until(lambda: len(metrics(tmp_path)) >= 3, *both)
    (tmp_path / "link").symlink_to(tmp_path / "checkpoints")
    (tmp_path / "link").replace(tmp_path / "metrics.jsonl")
    assert "Is a directory" in finish(first, 1)[1] and "the first host stopped" in finish(second, 1)[1]


@pytest.mark.slow
def test_an_error_on_the_first_host_ends_both(corpus, tmp_path, two_hosts):
    first, second = two_hosts(*train_arguments(corpus, tmp_path, data_train=f"{corpus}/train.en,{corpus}/val.de"))
    assert "aligned files" in finish(first, 1)[1] and "the first host stopped" in finish(second, 1)[1]


@pytest.mark.slow
def test_hosts_that_share_no_folder_stop(corpus, tmp_path):
    cluster = "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"
    first, second = (start(*train_arguments(corpus, tmp_path / str(i)), *cluster, i) for i in range(2))
    assert "another host stopped" in finish(first, 1)[1] and "the same folder" in finish(second, 1)[1]


@pytest.mark.slow
def test_thirty_kills_lose_nothing(corpus, tmp_path):
    settings, rng, run = {"train_steps": 400, "train_keep_checkpoints": 1}, random.Random(0), tmp_path / "killed"
    finish(start(*arguments(corpus, tmp_path / "whole", **settings)))
    reached, during_saves = 0, 0
    for kill in range(30):
        process = start(*arguments(corpus, run, train_checkpoint_every=2, **settings))
        if kill < 3:  # while it makes the tokenizer and the tokens
            wait_until((run / ".lock").exists, process)
        else:
            for line in process.stderr:
                if line.startswith("step "):
                    break
        time.sleep(rng.uniform(0, 0.5))
        process.kill()
        finish(process, -signal.SIGKILL)
        during_saves += any(run.glob("checkpoints/*tmp*"))
        latest = max(RunFolder(run).steps(), default=0)
        assert latest >= reached
        reached = latest
    finish(start(*arguments(corpus, run, **settings)))
    assert during_saves and metrics(run) == metrics(tmp_path / "whole")


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(corpus, tmp_path, uninterrupted):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        run = tmp_path / "run"
        finish(start(*arguments(corpus, run, train_steps=10, data_val="")))
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 60_000))
        err = finish(start(*arguments(corpus, run)), 1)[1]
        assert "No space left" in err.splitlines()[-1] and "Traceback" not in err
        (tmp_path / "filler").unlink()
        finish(start(*arguments(corpus, run)))
        assert metrics(run) == metrics(uninterrupted)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def launcher_options(launcher):
    """Those that keep two processes on this machine."""
    if launcher == "torchrun":
        return ["--no-python", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    if launcher == "mpiexec.hydra":
        return ["-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"]
    root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    return [*root, "--oversubscribe", "--bind-to", "none", "-n", "2"] if launcher == "mpirun" else ["-n", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun", "mpiexec.hydra", "srun", "torchrun"])
def test_a_real_launcher_is_recognised_and_hands_on_a_signal(corpus, tmp_path, launcher):
    """mpirun is Open MPI's, and srun needs a running Slurm with two CPUs on this machine."""
    if not shutil.which(launcher) or (launcher == "srun" and subprocess.run(["scontrol", "ping"]).returncode):
        pytest.skip(f"{launcher} is not ready on this machine")
    command = train_arguments(corpus, tmp_path, train_steps=10**6, train_checkpoint_every=10**6)
    if launcher != "torchrun":
        command += ["--coordinator", f"127.0.0.1:{free_port()}"]
    process = start(*command, launcher=[launcher, *launcher_options(launcher)])
    try:
        wait_until(lambda: len(metrics(tmp_path)) >= 3, process)
    finally:
        process.send_signal(signal.SIGTERM if launcher == "torchrun" else signal.SIGUSR1)
        err = process.communicate(timeout=120)[1]
    assert "on 2 x cpu" in err and f"Stopping at step {kept_steps(tmp_path)[0]}, with a checkpoint" in err


# Takes the place of `python -m transformer_jax`. The second host gets SIGTERM once it has begun to translate.
SIGNALLED_WHILE_TRANSLATING = """
import os, signal, sys
import jax
from transformer_jax import cli
from transformer_jax.engine.scheduler import Engine
from transformer_jax.training import validation

def step(engine, max_steps, real_step=Engine.step):
    print(f"translating on {engine._mesh.size}", file=sys.stderr)
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return real_step(engine, 1)

Engine.step = step
validation.MOST_GATHERED_BYTES = 0
sys.exit(cli.main(sys.argv[sys.argv.index("train") :]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [1, 2], ids=["each host translates alone", "the hosts translate together"])
def test_a_signal_to_one_host_cuts_a_validation_short(corpus, tmp_path, two_hosts, fsdp):
    command = train_arguments(corpus, tmp_path, validate=True, train_eval_every=1, mesh_fsdp=fsdp)
    for process in two_hosts(*command, devices=1, launcher=[sys.executable, "-c", SIGNALLED_WHILE_TRANSLATING]):
        assert f"translating on {fsdp}" in finish(process, 128 + signal.SIGTERM)[1]
    assert kept_steps(tmp_path) == [1] and not metrics(tmp_path, "val_loss")


@pytest.mark.slow
def test_hosts_with_a_compilation_cache_each_leave_it_unused(corpus, tmp_path, monkeypatch):
    cluster = "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"
    both = []
    for host in range(2):
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / f"home{host}"))
        both.append(start(*train_arguments(corpus, tmp_path / "run", train_steps=1), *cluster, host))
    first, _ = (finish(process)[1] for process in both)
    assert "each start compiles anew" in first and not list(tmp_path.glob("home*/*"))


UNLIKE_CPUS = """
import sys
from transformer_jax.cli import main
from transformer_jax.kernels import devices

devices._cpu_has_bfloat16 = lambda: sys.argv[-1] == "0"
sys.exit(main(sys.argv[sys.argv.index("train") :]))
"""


@pytest.mark.slow
def test_hosts_with_unlike_cpus_need_a_dtype_and_then_share_the_corpus_embeddings(corpus, tmp_path, two_hosts):
    launcher = sys.executable, "-c", UNLIKE_CPUS
    settings = {"train_embedding_init": "corpus", "train_steps": 2}
    command = train_arguments(corpus, tmp_path / "two", mesh_fsdp=2, **settings)
    for host in two_hosts(*command, "--config.model.dtype=fastest", devices=1, launcher=launcher):
        assert "set model.dtype to float32 or bfloat16" in finish(host, status=1)[1]
    for host in two_hosts(*command, "--config.model.dtype=float32", devices=1, launcher=launcher):
        finish(host)
    finish(start(*train_arguments(corpus, tmp_path / "one", **settings)))
    np.testing.assert_allclose(metrics(tmp_path / "two"), metrics(tmp_path / "one"), rtol=1e-4)
