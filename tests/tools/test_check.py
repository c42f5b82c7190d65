"""`transformer-jax check`, and the script that runs all the GPU work."""

import json
import os
import runpy
import sys

import jax
import pytest

from tests.support import ROOT, finish, start
from transformer_jax.errors import DeviceLostError
from transformer_jax.kernels.attention import interpret, tpu
from transformer_jax.tools import check
from transformer_jax.tools.benchmark import kernels


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.slow
def test_the_whole_check_passes_and_reports_every_part(monkeypatch):
    report = json.loads(finish(start("check", "--json"))[0])
    assert list(report) == ["machine", "kernels", "attention", "train", "decode", "translator"]
    assert (report["machine"]["chip"], report["machine"]["jax"]) == ("cpu", jax.__version__)
    assert {row["kernel"].split()[0] for row in report["kernels"]} == {"pallas", "splash", "xla"}
    assert all(0 < row["error"] < 0.02 for row in report["kernels"] if "needs JAX" not in row["note"])
    assert {row["kernel"] for row in report["attention"]} == {"xla", "jax.nn"}
    assert report["train"][0]["model"] == "tiny" and report["train"][0]["parameters"] == 1_802_368
    assert all(0 < row["prefill_ms"] < row["ms"] and row["decode_tokens_per_second"] for row in report["decode"])
    assert report["translator"]["bleu"] > 90 and report["translator"]["path"].startswith("pallas")


@pytest.mark.parametrize("kernel", [lambda q, *_, **__: q, lambda *_, **__: 1 / 0], ids=["wrong", "broken"])
def test_a_faulty_kernel_is_named_in_the_table_and_fails_the_command(command, monkeypatch, kernel):
    def one_case(seconds):
        with interpret("tpu"):
            return kernels._check_here({"packed": dict(kernels._hard_cases())["packed"]}, seconds)

    paths = []
    monkeypatch.setitem(kernels.LENGTHS, "tpu", 40)
    monkeypatch.setattr(tpu, "attend", kernel)
    monkeypatch.setattr(kernels, "check", one_case)
    monkeypatch.setattr(kernels, "time_attention", lambda seconds: [])
    monkeypatch.setattr(check, "_translator", lambda through_pallas: paths.append(through_pallas) or 1 / 0)
    monkeypatch.setattr(check, "_steps", list)
    monkeypatch.setattr(check, "_decodings", list)
    try:
        status, out, err = command("check")
    finally:
        jax.clear_caches()  # which hold the wrong kernel
    verdicts = {line.split()[2]: "WRONG" in line for line in out.splitlines() if line.startswith("kernels")}
    assert verdicts == {"pallas": True, "splash": False, "xla": False}
    assert paths == [False] and "ZeroDivisionError" in out.splitlines()[-1]
    assert status == 1 and err.endswith("error: 2 wrong result(s), in kernels, translator\n")


def test_a_lost_device_still_leaves_the_report_so_far(command, monkeypatch):
    def lose_the_device(**_):
        raise DeviceLostError("a kernel hung")

    checked = [{"case": "causal", "kernel": "pallas", "error": 0.001, "wrong": False, "note": ""}]
    statuses = []
    monkeypatch.setattr(kernels, "check", lambda seconds: checked)
    monkeypatch.setattr(check, "_translator", lose_the_device)
    monkeypatch.setattr(os, "_exit", statuses.append)
    _, out, err = command("check", "--json")
    assert json.loads(out)["kernels"] == checked and "error: a kernel hung" in err and statuses == [1]


@pytest.mark.parametrize(
    ("other", "wrong"), [((9.01, 2.01), False), ((9.1, 2.0), True), ((9.0, 2.1), True), ((float("nan"), 2.0), True)]
)
def test_paths_whose_first_steps_differ_are_wrong(other, wrong):
    rows = [{"first_loss": loss, "first_gradient_norm": norm, "wrong": False} for loss, norm in ((9.0, 2.0), other)]
    assert [row["wrong"] for row in check._with_first_steps_compared(rows)] == [wrong, wrong]


def test_a_part_of_the_gpu_work_stops_at_a_failure_or_at_its_limit(tmp_path):
    script = runpy.run_path(str(ROOT / "benchmarks" / "gpu_work.py"))
    run_part, log = script["run_part"], tmp_path / "part.log"
    say, fail, wait = (
        [sys.executable, "-c", code] for code in ("print(6 * 7)", "exit(3)", "import time; time.sleep(99)")
    )
    assert run_part([say], log, "").startswith("done") and "42" in log.read_text()
    assert run_part([fail, say], log, "") == "failed with status 3" and "42" not in log.read_text()
    run_part.__globals__["LIMIT_SECONDS"] = 0.2
    assert run_part([wait], log, "").startswith("cut off")
    words = [word for commands in script["parts"]("data", None, "").values() for line in commands for word in line]
    assert all((ROOT / word.partition("::")[0]).exists() for word in words if ".py" in word and word != sys.executable)
