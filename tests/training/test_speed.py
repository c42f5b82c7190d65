import pytest

from transformer_jax.training import speed
from transformer_jax.training.speed import FinishedStep, Speedometer


def speeds(finishing_times):
    """With every step logged."""
    speedometer = Speedometer()
    speedometer.mark(0, 0.0)
    found = []
    for step, at in enumerate(finishing_times, start=1):
        found.append(speedometer.steps_per_second(FinishedStep(step, {}, at)))
        speedometer.mark(step, at)
    return found


def test_two_quick_steps_that_are_noticed_together_make_no_spike():
    times = [step / 100 for step in range(1, 301)]
    times[199] = times[200] - 1e-6
    assert speeds(times) == pytest.approx([100] * 300, rel=0.02)


def test_the_slow_first_step_does_not_drag_the_next_ones_down():
    assert speeds([5 + step / 8 for step in range(20)])[1:] == [8] * 19


def test_each_slow_step_has_its_own_speed():
    assert speeds([2, 4, 8, 10]) == [0.5, 0.5, 0.25, 0.5]


def test_a_pause_does_not_count(monkeypatch):
    speedometer = Speedometer()
    speedometer.mark(0, 0.0)
    with monkeypatch.context() as patch:
        patch.setattr(speed, "time", type("Clock", (), {"perf_counter": iter([2.0, 12.0]).__next__}))
        with speedometer.paused():
            pass
    assert speedometer.steps_per_second(FinishedStep(8, {}, 14.0)) == 2
