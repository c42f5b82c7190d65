"""The command as a process: how it starts, and how Ctrl-C ends it."""

import contextlib
import gc
import io
import os
import platform
import signal
import subprocess
import sys
import time

import pytest

from tests.support import FIXTURES, ROOT, on_message, train_arguments
from transformer_jax.cli import main

CALLER = "print('caller', flush=True); from transformer_jax import cli; cli.main()"
UNTUNED = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"} | {"PYTHONPATH": str(ROOT)}


@pytest.mark.parametrize("program", [["-c", CALLER], ["-"], ["script.py"], ["-m", "script"], ["train.py"]])
def test_a_caller_of_main_runs_once(tmp_path, program):
    for name in "script.py", "train.py":
        (tmp_path / name).write_text(CALLER)
    options = {"input": CALLER, "env": UNTUNED, "cwd": tmp_path, "capture_output": True, "text": True}
    out = subprocess.run([sys.executable, *program, "--help"], **options).stdout
    assert out.count("caller") == 1 and out.count("usage:") == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize("program", [["-m", "transformer_jax"], ["-B", "transformer-jax"], [ROOT / "train.py"]])
def test_the_command_itself_restarts_with_a_tuned_malloc(tmp_path, program):
    (tmp_path / "transformer-jax").write_text("from transformer_jax.cli import main; main()")
    (tmp_path / "sitecustomize.py").write_text("import os; print('GLIBC_TUNABLES' in os.environ, flush=True)")
    options = {"env": UNTUNED | {"PYTHONPATH": f"{ROOT}:{tmp_path}"}, "cwd": tmp_path, "capture_output": True}
    assert subprocess.run([sys.executable, *program, "--help"], **options).stdout.startswith(b"False\nTrue\nusage:")


def test_main_runs_with_stdout_redirected(tmp_path):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["export", str(FIXTURES / "format1" / "export"), str(tmp_path)]) == 0


def in_a_garbage_collection():
    gc.callbacks.append(lambda phase, _: phase == "start" and signal.raise_signal(signal.SIGINT))
    try:
        gc.collect(0)
    finally:
        gc.callbacks.pop()
    time.sleep(5)


def in_a_library_that_ignores_it():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    time.sleep(5)


def in_a_library_that_makes_it_another_error():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise RuntimeError("the iterator failed") from None


@pytest.mark.parametrize(
    "press", [in_a_garbage_collection, in_a_library_that_ignores_it, in_a_library_that_makes_it_another_error]
)
def test_ctrl_c_always_stops(command, corpus, tmp_path, press):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job begins with it ignored
    with on_message("Data:", press):
        status, _, err = command(*train_arguments(corpus, tmp_path))
    assert status == 130 and "Traceback" not in err and not (tmp_path / "metrics.jsonl").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
