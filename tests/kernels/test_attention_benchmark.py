import contextlib
import dataclasses

import pytest

from tests.kernels.attention_reference import ON_CPU, visible
from transformer_jax import timing
from transformer_jax.errors import InputError
from transformer_jax.kernels.attention import interpret
from transformer_jax.tools import workloads
from transformer_jax.tools.benchmark import attention, scaling
from transformer_jax.tools.workloads import AttentionCase

SMALL = AttentionCase(2, 128, 1, 64, causal=True, mean_segment=30)


@pytest.mark.parametrize("changes", [{}, {"causal": False}, {"causal": False, "window": 9}, {"mean_segment": None}])
def test_flops_count_the_visible_pairs(changes):
    case = dataclasses.replace(SMALL, **changes)
    pairs = visible(2, 128, 128, case.causal, case.window, case.segments()).sum()
    assert workloads.attention_flops(case) == 4 * 64 * pairs


def test_timing_leaves_out_the_first_call(monkeypatch):
    clock = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(clock))
    assert timing.median_ms(lambda: clock.append(0.002 if clock else 60), repeats=1) == pytest.approx(2)


@pytest.mark.skipif(not ON_CPU, reason="only a CPU scales cases down")
def test_rows_are_labelled_and_checked_and_a_failure_is_a_note(monkeypatch):
    monkeypatch.setitem(workloads.ATTENTION, "small", SMALL)
    monkeypatch.setattr(attention, "implementations", lambda case: ["xla", "pallas"])
    xla, pallas = attention.run(["small"])
    assert (xla["case"], xla["shape"]) == ("small (scaled down)", [1, 128, 1, 64])
    assert min(xla["ms"], xla["tflops"], xla["memory_mib"]) > 0
    assert xla["error"] < 1e-5
    assert pallas["ms"] is None
    assert "cannot run" in pallas["note"]


def test_bad_names_are_refused_before_any_timing(tmp_path):
    with pytest.raises(InputError, match="choose from sentences"):
        attention.run(["sentence"])
    with pytest.raises(InputError, match="image extension"):
        scaling.plot(tmp_path / "cost.txt")
    with pytest.raises(InputError, match="no folder"):
        scaling.plot(tmp_path / "missing" / "cost.png")


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"causal": False, "mean_segment": None}, {"window": 9}])
def test_splash_is_given_the_same_problem(changes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if not ON_CPU and "splash" not in attention.implementations(SMALL):
        pytest.skip("Splash needs a TPU, or a CPU to interpret it")
    case = dataclasses.replace(SMALL, **changes)
    with interpret("tpu") if ON_CPU else contextlib.nullcontext():
        figures = attention.measure(case, attention.candidate("splash", case))
    assert figures["kernel"] == "splash 128x128" and figures["error"] < (1e-5 if ON_CPU else 2e-2)


@pytest.mark.slow
def test_the_plot_has_three_curves(tmp_path):
    points = scaling.plot(tmp_path / "cost.svg", lengths=(128, 256))
    assert len(points) == 6
    assert all(curve in (tmp_path / "cost.svg").read_text() for curve in ("dense", "fused", "window of 256"))
