import json
import math
import re
import types

import jax
import pytest
import safetensors.numpy

from tests.support import FIXTURES, MICRO, assert_refused, finish, start
from transformer_jax import Model, timing
from transformer_jax.tools.plan.collectives import collective_bytes


@pytest.fixture
def takes(monkeypatch):
    """Gives the benchmarks a clock that stands still, except that a call of one method takes `seconds(arguments)`."""
    elapsed = []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: sum(elapsed)))

    def set_duration(cls, name, seconds):
        method = getattr(cls, name)

        def timed(self, *arguments, **options):
            elapsed.append(seconds(*arguments))
            return method(self, *arguments, **options)

        monkeypatch.setattr(cls, name, timed)

    return set_duration


def test_benchmark_train_reports_the_time_of_one_step(command, takes, tmp_path):
    takes(jax.stages.Compiled, "__call__", lambda *_: 0.25)
    (row,) = json.loads(command("benchmark", "train", "--config", MICRO, "--json", "--profile", tmp_path)[1])
    assert (row["device"], row["batch"], row["utilisation"]) == ("8 x cpu", "8 x 64", None)
    assert (row["step_ms"], row["tokens_per_second"]) == (250, 2048)
    assert row["first_loss"] == pytest.approx(math.log(700), abs=1)  # a new model guesses among 700 tokens
    assert any(tmp_path.rglob("*.xplane.pb"))


def decoding_table(command, kind):
    settings = f"--config.model.kind={kind}", "--config.mesh.tensor=2"
    header, line = command("benchmark", "decode", "--config", MICRO, *settings, "--batch", 3)[1].splitlines()
    return dict(zip(re.split(" {2,}", header), re.split(" {2,}", line), strict=True))


def test_benchmark_decode_translates_to_the_length_limit(command, takes):
    takes(Model, "translate", lambda *_: 0.064)
    row = decoding_table(command, "encoder-decoder")
    assert (row["device"], row["batch"], row["beams"], row["length"]) == ("8 x cpu", "3", "2", "32")
    assert (row["ms"], row["step_ms"], row["tokens_per_second"], row["prefill_ms"]) == ("64", "2", "1,500", "-")


def test_benchmark_decode_tells_the_prefill_from_the_later_tokens(command, takes):
    takes(Model, "generate", lambda _, tokens: 0.034 + 0.002 * (tokens - 1))
    row = decoding_table(command, "decoder")
    assert (row["ms"], row["step_ms"], row["tokens_per_second"]) == ("96", "3", "1,000")
    assert (row["prefill_ms"], row["decode_tokens_per_second"]) == ("34", "1,500")


@pytest.mark.slow
def test_a_benchmark_times_and_names_the_model_of_init_from(command, tmp_path):
    export, settings = FIXTURES / "format1" / "export", "--config.train.batch_tokens=512"
    (row,) = json.loads(command("benchmark", "train", f"--config.train.init_from={export}", settings, "--json")[1])
    weights = safetensors.numpy.load_file(export / "params.safetensors")
    assert (row["model"], row["parameters"]) == (str(export), sum(x.size for x in weights.values()))
    assert_refused(command("benchmark", "train", f"--config.train.init_from={tmp_path / 'absent'}"), "absent")


def test_plan_divides_the_state_over_the_devices(monkeypatch):
    monkeypatch.setenv("TRANSFORMER_JAX_INTERPRET", "tpu")  # this may not get in its way
    shape = "--config.model.width=128", "--config.model.heads=4", "--config.train.batch_tokens=1024"
    settings = *shape, "--config.mesh.fsdp=16", "--config.model.attention=xla"
    out, _ = finish(start("plan", "--config", MICRO, *settings, "--devices", 16, "--json"))
    found = json.loads(out)
    # The table, 3 attentions, 2 feed-forward networks and 7 norms. Adam keeps 3 float32 numbers for each parameter.
    parameters = 700 * 128 + 3 * 4 * 128 * 128 + 2 * 2 * 128 * 32 + 7 * 128
    assert found["parameters"] == parameters
    assert found["state_bytes_per_device"] == pytest.approx(12 * parameters / 16, rel=0.1)
    assert found["fits"] and found["collective_bytes_per_device"]["all-gather"] >= parameters


def test_collectives_in_a_loop_count_once_per_trip():
    hlo = """
%body (p: f32[4]) -> f32[4] {
  %a = (f32[4]{0}, bf16[2,3]{1,0}) all-reduce(%p, %q), to_apply=%sum
}
ENTRY %main (p: f32[4]) -> f32[4] {
  %w = f32[4]{0} while(%p), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %g = f32[8]{0} all-gather(%w), dimensions={0}
}"""
    assert collective_bytes(hlo) == {"all-reduce": 5 * (16 + 12), "all-gather": 32}


def test_decoding_is_timed_in_the_precision_of_translate(command, monkeypatch):
    monkeypatch.setattr("transformer_jax.kernels.devices._cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(
        "transformer_jax.tools.benchmark.decode._measure", lambda model, *_: {"dtype": model.config.dtype}
    )
    _, out, _ = command("benchmark", "decode", "--config", "tiny", "--batch", 1, "--json")
    assert '"auto"' in out
