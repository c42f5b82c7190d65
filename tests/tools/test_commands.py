import json
import re

import pytest
import safetensors.numpy

from tests.support import FIXTURES, MICRO, assert_refused, finish, start
from transformer_jax.tools.plan import collective_bytes


def test_benchmark_train_reports_consistent_figures(command, tmp_path):
    (row,) = json.loads(command("benchmark", "train", "--config", MICRO, "--json", "--profile", tmp_path)[1])
    assert (row["device"], row["batch"], row["utilisation"]) == ("8 x cpu", "8 x 64", None)
    assert row["tokens_per_second"] == pytest.approx(512 / row["step_ms"] * 1e3, abs=1)
    assert any(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize("kind", ["encoder-decoder", "decoder"])
def test_benchmark_decode_prints_a_table(command, kind):
    settings = f"--config.model.kind={kind}", "--config.mesh.tensor=2"
    out = command("benchmark", "decode", "--config", MICRO, *settings, "--batch", 3)[1]
    row = dict(zip(*(re.split(" {2,}", line) for line in out.splitlines()), strict=True))
    assert (row["device"], row["batch"], row["length"]) == ("8 x cpu", "3", "32")
    assert float(row["step_ms"]) == pytest.approx(float(row["ms"].replace(",", "")) / 32, rel=0.02)


def test_a_benchmark_times_and_names_the_model_of_init_from(command, tmp_path):
    export, settings = FIXTURES / "format1" / "export", "--config.train.batch_tokens=512"
    (row,) = json.loads(command("benchmark", "train", f"--config.train.init_from={export}", settings, "--json")[1])
    weights = safetensors.numpy.load_file(export / "params.safetensors")
    assert (row["model"], row["parameters"]) == (str(export), sum(x.size for x in weights.values()))
    assert_refused(command("benchmark", "train", f"--config.train.init_from={tmp_path / 'absent'}"), "absent")


def test_plan_divides_the_state_over_the_devices(monkeypatch):
    monkeypatch.setenv("TRANSFORMER_JAX_INTERPRET", "tpu")  # this may not get in its way
    shape = "--config.model.width=128", "--config.model.heads=4", "--config.train.batch_tokens=1024"
    found = json.loads(
        finish(
            start(
                "plan",
                "--config",
                MICRO,
                *shape,
                "--config.mesh.fsdp=16",
                "--config.model.attention=xla",
                "--devices",
                16,
                "--json",
            )
        )[0]
    )
    assert found["state_bytes_per_device"] == pytest.approx(12 * found["parameters"] / 16, rel=0.1)
    assert found["fits"] and found["collective_bytes_per_device"]["all-gather"] >= found["parameters"]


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
