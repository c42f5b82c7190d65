"""The choosing of kernels, among candidates that are slow, wrong or broken."""

import json
import logging
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import finish
from tests.training.test_hosts import free_port
from transformer_jax.errors import DeviceLostError, InputError
from transformer_jax.kernels.tuning import Problem, Tuner, cache, trials, tuner
from transformer_jax.kernels.tuning.crashes import CrashLog

X = np.linspace(1, 2, 64 * 1024, dtype=np.float32)
TRIED_AGAIN = []


@pytest.fixture(autouse=True)
def nothing_is_tried_again():
    TRIED_AGAIN.clear()
    yield
    assert not TRIED_AGAIN


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("transformer_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "transformer_jax")


def on_host(function):
    return lambda x: jax.pure_callback(lambda x: function(np.asarray(x)), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def right(x):
    return 2 * x


def slow(seconds=0.11):
    return on_host(lambda x: time.sleep(seconds) or 2 * x)


def does_not_compile(x):
    raise NotImplementedError("no such layout")


def must_not_run(x):
    TRIED_AGAIN.append(x)
    return x


def problem(shape="one shape", **candidates):
    names = {name.replace("_", " "): function for name, function in candidates.items()}
    return Problem("doubling", shape, names | {"xla": names.get("xla", slow())}, lambda: (X,))


def choose(problem, implementation="auto", **settings):
    return Tuner(gradients=True, **settings).choose(problem, implementation)


def test_the_fastest_wins_whatever_the_guess_and_the_log_has_every_time(caplog):
    assert choose(problem(pallas_a=slow(), pallas_b=right)) == "pallas b"
    assert "timed now: pallas b. In ms: pallas b = " in caplog.text and "; pallas a = 1" in caplog.text
    assert choose(problem("another", pallas=slow(), xla=right)) == "xla"


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x: 2.1 * x, "wrong (relative error 0.05)"),
        (lambda x: (2 * x).at[-16:].set(0), "wrong"),  # in all, that is an error of only 0.02
        (lambda x: (2 * x).at[5].set(jnp.nan), "wrong (relative error inf)"),
        (does_not_compile, "does not compile (NotImplementedError: no such layout)"),
        (lambda x: x[1:], "it failed"),
    ],
)
def test_a_faulty_kernel_loses_however_fast_it_is(caplog, kernel, reason):
    assert choose(problem(pallas=kernel)) == "xla"
    assert "Without a time: pallas: it" in caplog.text and reason in caplog.text


def test_a_kernel_that_is_wrong_only_at_times_loses():
    factors = iter([2, 3])
    assert choose(problem(pallas=on_host(lambda x: next(factors) * x))) == "xla"


def test_a_named_implementation_has_its_variants_timed_and_is_refused_if_faulty():
    assert choose(problem(pallas_a=slow(0.2), pallas_b=slow(), cudnn=must_not_run, xla=right), "pallas") == "pallas b"
    with pytest.raises(InputError, match=r"no kernel works .* model.attention=auto. pallas: its results are wrong"):
        choose(problem("another", pallas=lambda x: x), "pallas")


def test_a_second_start_tries_nothing_unless_the_shape_chip_or_jax_differ(monkeypatch, caplog):
    assert choose(problem(pallas=right)) == "pallas"
    assert choose(problem(pallas=must_not_run, xla=must_not_run)) == "pallas"
    assert "as timed before: pallas. In ms" in caplog.text
    assert choose(problem("another", pallas=lambda x: x)) == "xla"
    for change in {"chip": "another"}, {"jax": "0.1"}:
        with monkeypatch.context() as patch:
            patch.setattr(cache, "machine", lambda machine=cache.machine() | change: machine)  # noqa: B008
            assert choose(problem(pallas=lambda x: x)) == "xla"


@pytest.mark.parametrize("content", ["{", "[]", '{"doubling (one shape, with gradients)": {"winner": "pallas"}}'])
def test_a_damaged_cache_is_timed_again(tmp_path, content):
    choose(problem(pallas=right))
    (entry,) = tmp_path.rglob("*.json")
    entry.write_text(content)
    assert choose(problem(pallas=lambda x: x)) == "xla"


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "transformer-jax").write_text("a file, where the folder would be")
    assert choose(problem(pallas=right)) == "pallas"


def test_a_runs_record_stands_on_the_same_machine_only(tmp_path, monkeypatch):
    first = Tuner(gradients=True)
    first.choose(problem(pallas=right))
    record = json.loads(json.dumps(first.record()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
    now = problem(pallas=slow(), xla=right)
    assert choose(now, recorded=record | {"jax": "0.1"}) == choose(now, recorded=record | {"chip": "another"}) == "xla"
    assert choose(now, recorded=record) == "pallas"
    assert choose(problem(cudnn=must_not_run, pallas=must_not_run), recorded=record, tune=False) == "pallas"
    for damaged in [1, 2], record | {"choices": []}, record | {"choices": dict.fromkeys(record["choices"], 3)}:
        assert choose(now, recorded=damaged) == "xla"
    later = Tuner(gradients=True, recorded=record)
    later.choose(problem("another", pallas=right))
    assert len(later.record()["choices"]) == 2


def test_kernels_that_do_not_repeat_are_named_and_can_be_left_out(caplog):
    rng = np.random.default_rng(0)
    noisy = on_host(lambda x: 2 * x + np.float32(1e-4 * rng.random()))
    for shape, name, kernel in ("one", "pallas", noisy), ("two", "cudnn", right):
        caplog.clear()
        assert choose(problem(shape, **{name: kernel})) == name
        assert "may not repeat bitwise" in caplog.text
        assert choose(problem(shape, **{name: kernel}), repeatable=True) == "xla"
    with pytest.raises(InputError, match="leaves out cudnn"):
        choose(problem(cudnn=right), "cudnn", repeatable=True)


def test_without_tuning_the_best_guess_is_taken_untried():
    untried = problem(cudnn=must_not_run, pallas=must_not_run, xla=must_not_run)
    assert choose(untried, tune=False) == "cudnn"
    assert choose(untried, tune=False, repeatable=True) == "pallas"


def test_time_runs_out_for_the_least_likely_and_a_stuck_compiler_is_not_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 8)
    monkeypatch.setattr(trials, "END_OF_COMPILING", 0.6)
    released = threading.Event()
    try:
        stuck = problem(pallas_a=slow(), pallas_b=lambda x: released.wait() and x, pallas_c=right, cudnn=right)
        assert choose(stuck) == "cudnn"
    finally:
        released.set()
    assert "pallas c: there was no time" in caplog.text


def test_a_start_without_the_time_takes_xla_and_leaves_the_choice_to_the_next(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "BUDGET_SECONDS", 0)
        assert choose(problem(pallas=must_not_run)) == "xla"
    assert choose(problem(pallas=right)) == "pallas"


def test_a_new_candidate_is_timed():
    assert choose(problem(pallas=lambda x: x)) == "xla"
    assert choose(problem(pallas=lambda x: x, cudnn=right)) == "cudnn"


def test_where_the_xla_path_does_not_fit_the_best_guess_is_taken():
    def too_large(x):
        raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")

    assert choose(problem(pallas=right, xla=too_large)) == "pallas"


def test_two_variants_that_crashed_take_their_implementation_with_them():
    for name in "a", "b":
        CrashLog([cache.crash_folder()]).exclude(f"doubling: pallas {name}")
    assert choose(problem(pallas_a=must_not_run, pallas_c=must_not_run, cudnn=right)) == "cudnn"


def test_a_kernel_that_hangs_stops_this_start_and_is_left_out_of_the_next(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(trials, "HANG_SECONDS", 0.5)
    released = threading.Event()
    try:
        with pytest.raises(DeviceLostError, match="'pallas' hung in its trial"):
            choose(problem(pallas=on_host(lambda x: released.wait() and x), xla=right))
    finally:
        released.set()
    assert choose(problem("another", pallas=must_not_run, cudnn=right)) == "cudnn"
    assert "pallas: it hung, or the process died" in caplog.text
    assert f"delete {tmp_path / 'transformer-jax' / 'kernels'}" in caplog.text
    shutil.rmtree(tmp_path / "transformer-jax" / "kernels")
    assert choose(problem("another", pallas=right, cudnn=slow())) == "pallas"


def test_a_kernel_that_breaks_the_device_is_left_out_of_the_next_start(monkeypatch):
    monkeypatch.setattr(trials, "_device_works", lambda: False)
    with pytest.raises(DeviceLostError, match="'pallas' broke the device"):
        choose(problem(pallas=on_host(lambda x: 1 / 0), xla=right))
    assert choose(problem(pallas=must_not_run, xla=right)) == "xla"


SIGNALLED = """
    import os, pathlib, sys, time, jax, numpy as np
    from transformer_jax.kernels.tuning import Problem, Tuner

    def die(x):
        os.kill(os.getpid(), int(sys.argv[1]))
        time.sleep(60)

    candidates = {"pallas": lambda x: jax.pure_callback(die, x, x), "xla": lambda x: 2 * x}
    problem = Problem("doubling", "one shape", candidates, lambda: (np.ones(4, np.float32),))
    Tuner(gradients=True, crash_folder=pathlib.Path(sys.argv[2])).choose(problem)
"""


def signalled_in_a_trial(number, run):
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(SIGNALLED), str(number), run]).returncode == -number


def test_a_kernel_that_kills_the_process_is_left_out_of_the_next_start_on_any_host(tmp_path, monkeypatch):
    signalled_in_a_trial(signal.SIGKILL.value, tmp_path / "run")
    assert choose(problem(pallas=must_not_run, cudnn=right)) == "cudnn"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
    assert choose(problem(pallas=must_not_run, cudnn=right), crash_folder=tmp_path / "run") == "cudnn"


def test_a_preemption_during_a_trial_blames_no_kernel(tmp_path):
    signalled_in_a_trial(signal.SIGTERM.value, tmp_path / "run")
    assert choose(problem(pallas=right), crash_folder=tmp_path / "run") == "pallas"


def test_no_kernel_is_blamed_for_a_live_trial_for_ctrl_c_or_among_several_suspects(tmp_path):
    def next_start():
        crashes = CrashLog([tmp_path])
        with crashes.recording():
            return crashes.excluded, crashes.cause_is_unknown

    live = CrashLog([tmp_path])
    with pytest.raises(KeyboardInterrupt), live.recording(), live.trying("a"):
        assert next_start() == (set(), False)
        raise KeyboardInterrupt
    assert next_start() == (set(), False)
    (tmp_path / "dead.trying").write_text('["a", "b"]')
    assert next_start() == (set(), True)


@pytest.mark.parametrize(("guess", "traces"), [(right, [["pallas"] * 2]), (lambda x: x, [["pallas"] * 2, ["xla"] * 2])])
def test_a_job_is_traced_again_only_if_a_trial_overturns_a_guess(guess, traces):
    def start():
        seen, chooser = [], Tuner(gradients=True)
        chooser.traced(lambda: seen.append([chooser.choose(problem(shape, pallas=guess)) for shape in "ab"]))
        return seen

    assert start() == traces
    assert start() == traces[-1:]


HOST = """
    import os, sys, time, jax, numpy as np
    from transformer_jax.kernels.tuning import Problem, Tuner

    host = int(sys.argv[2])
    os.environ["XDG_CACHE_HOME"] += f"/{host}"
    jax.distributed.initialize(sys.argv[1], 2, host, cluster_detection_method="deactivate")
    slow = lambda x: jax.pure_callback(lambda x: time.sleep(0.11) or 2 * np.asarray(x), x, x)
    candidates = {"pallas a": (slow, lambda x: 2 * x)[host], "pallas b": (lambda x: 2 * x, slow)[host], "xla": slow}
    problem = Problem("doubling", "one shape", candidates, lambda: (np.ones(4, np.float32),))
    tuner = Tuner(gradients=True, all_hosts=True)
    jax.jit(lambda: print("chose", tuner.choose(problem), flush=True))()
    try:
        broken = {"xla": lambda x: jax.pure_callback(lambda x: 1 / 0, x, x)}
        tuner.choose(problem._replace(shape="another", candidates=candidates | broken))
    except ValueError as error:
        print(error, flush=True)
"""


def test_all_hosts_take_the_first_ones_choice_or_its_error():
    command = sys.executable, "-c", textwrap.dedent(HOST), f"127.0.0.1:{free_port()}"
    hosts = [subprocess.Popen([*command, host], stdout=subprocess.PIPE, text=True) for host in "01"]
    try:
        for out, _ in map(finish, hosts):
            assert "chose pallas b" in out and "the first host could not try the kernels" in out
    finally:
        for host in hosts:
            host.kill()
