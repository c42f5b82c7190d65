import jax
import pytest

from tests.support import assert_refused, train_arguments
from transformer_jax.config.schema import TrainConfig


def test_a_range_includes_both_ends():
    assert [list(TrainConfig(profile=text).profiled_steps) for text in ("", "4", "2-4")] == [[], [4], [2, 3, 4]]
    for text in "0-3", "5-4", "a", "1-", "1:3":
        with pytest.raises(ValueError, match="such as 10-15"):
            TrainConfig(profile=text)


def traced_steps(run):
    steps = []
    for path in run.glob("tensorboard/plugins/profile/*/*.xplane.pb"):
        lines = [line for plane in jax.profiler.ProfileData.from_file(str(path)).planes for line in plane.lines]
        steps += [dict(event.stats)["step_num"] for line in lines for event in line.events if event.name == "train"]
    return sorted(steps)


@pytest.mark.slow
def test_the_trace_holds_those_steps_and_no_others(command, corpus, tmp_path):
    assert_refused(command(*train_arguments(corpus, tmp_path, train_profile="5-7")), "steps 1 to 6")
    for _ in "begun", "repeated":
        assert command(*train_arguments(corpus, tmp_path, train_profile="3-4"))[0] == 0
    assert traced_steps(tmp_path) == [3, 4]
    assert_refused(command(*train_arguments(corpus, tmp_path, train_profile="6-8", train_steps=8)), "steps 7 to 8")
    assert command(*train_arguments(corpus, tmp_path, train_profile="8", train_steps=8))[0] == 0
    assert traced_steps(tmp_path) == [3, 4, 8]


@pytest.mark.slow
def test_a_branch_does_not_trace_its_parents_steps_again(command, corpus, tmp_path):
    parent = tmp_path / "parent"
    assert command(*train_arguments(corpus, parent, train_profile="4", train_steps=4, train_checkpoint_every=2))[0] == 0
    assert command("train", "--workdir", tmp_path / "branch", f"--config.train.branch_from={parent}@2")[0] == 0
    assert (traced_steps(parent), traced_steps(tmp_path / "branch")) == ([4], [])
