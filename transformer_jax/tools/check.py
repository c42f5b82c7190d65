"""The parts of `transformer-jax check`: are this machine's kernels right, and how fast are they?"""

import contextlib
import functools
import importlib.metadata
import logging
import math
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from transformer_jax.config import Config, load_config
from transformer_jax.config.recipes import read_draft
from transformer_jax.errors import DeviceLostError, first_line, is_out_of_memory
from transformer_jax.inference.model import load
from transformer_jax.kernels.attention import interpret, registry
from transformer_jax.tools.benchmark import decode, kernels, train
from transformer_jax.tools.benchmark.attention import call_of, on_cpu
from transformer_jax.tools.workloads import ATTENTION
from transformer_jax.training import costs, loop

log = logging.getLogger(__name__)

Row = dict[str, Any]
Measure = Callable[[], list[Row]]  # a benchmark that gives one row

PACKAGES = ("transformer-jax", "jax", "jaxlib", "flax")
FIRST_STEP_TOLERANCES = {"first_loss": 0.002, "first_gradient_norm": 0.02}  # between kernels, in bfloat16
LEAST_BLEU = 90  # the translator's; with right kernels it reaches about 100


class Limits(NamedTuple):
    """In seconds. They keep the whole check under 3 minutes on a CPU and 8 on an accelerator."""

    kernels: float
    attention: float
    last_start: float  # after this, no more is begun


LIMITS = {"cpu": Limits(100, 25, 165), "accelerator": Limits(100, 70, 400)}


def run(report: dict[str, Any]) -> None:
    """Fills in the report part by part, so that the caller has the earlier ones if a kernel takes the device with it.

    `machine` and `translator` are one object each, and the other parts are lists of rows.
    """
    limits = LIMITS["cpu" if on_cpu() else "accelerator"]
    start = time.monotonic()

    def attempt(about: Row, measure: Measure) -> Row:
        if time.monotonic() - start > limits.last_start:
            return about | {"wrong": False, "note": "there was no time to run it"}
        return about | _guarded(measure)

    report.update(machine=_machine(), kernels=[], attention=[], train=[], decode=[], translator={})
    log.info("Checking the kernels.")
    report["kernels"] = kernels.check(limits.kernels)
    log.info("Training a small translator.")
    ours = [row for row in report["kernels"] if row["kernel"].startswith("pallas")]
    trusted = any(row["error"] is not None for row in ours) and not any(row["wrong"] for row in ours)
    report["translator"] = attempt({"model": "demo"}, lambda: [_translator(through_pallas=trusted)])
    log.info("Timing attention.")
    report["attention"] = kernels.time_attention(limits.attention)
    log.info("Timing a training step.")
    report["train"] = _with_first_steps_compared([attempt(*job) for job in _steps()])
    log.info("Timing decoding.")
    report["decode"] = [attempt(*job) for job in _decodings()]


def rows_of(report: Mapping[str, Any]) -> Iterator[tuple[str, Row]]:
    """Each result, with the name of its part."""
    for part, found in report.items():
        if part != "machine" and found:
            yield from ((part, row) for row in (found if isinstance(found, list) else [found]))


def _machine() -> Row:
    device = jax.local_devices()[0]
    return {
        "chip": device.device_kind,
        "devices": jax.local_device_count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "python": platform.python_version(),
        **{name: _version(name) for name in PACKAGES},
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"  # run from a checkout


def _guarded(measure: Measure) -> Row:
    """A failure is a result too, and the other parts still count."""
    package = logging.getLogger("transformer_jax")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        return {"wrong": False, "note": ""} | measure()[0]
    except DeviceLostError:
        raise
    except Exception as error:
        return {"wrong": not is_out_of_memory(error), "note": f"{type(error).__name__}: {first_line(error)}"}
    finally:
        package.setLevel(level)


def _paths() -> dict[str, dict[str, Any]]:
    """The settings of the default, and on an accelerator those of the best path that has no kernel of ours."""
    if on_cpu():
        return {"auto": {}}
    vendor = next((name for name in ("cudnn", "splash") if _can_run(name)), "xla")
    return {"auto": {}, vendor: {"model.attention": vendor, "model.row_kernels": False}}


def _steps() -> Iterator[tuple[Row, Measure]]:
    recipe, settings = "tiny", dict[str, Any]()
    if not on_cpu():
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        recipe, settings = "base", {"train.batch_tokens": (32_768 if memory > 2**35 else 8192) * jax.device_count()}
    for path, choices in _paths().items():
        config = load_config(recipe, settings | choices)
        yield _about(recipe, config, path), functools.partial(train.run, config)


def _with_first_steps_compared(rows: list[Row]) -> list[Row]:
    """Every path takes the same first step, so their losses and their gradients' norms must agree."""
    for name, tolerance in FIRST_STEP_TOLERANCES.items():
        values = [row[name] for row in rows if name in row]
        if not all(math.isclose(value, values[0], rel_tol=tolerance) for value in values):
            fault = {"wrong": True, "note": f"the paths' {name} differs: {values}"}
            return [row | fault | dict.fromkeys(FIRST_STEP_TOLERANCES) for row in rows]  # JSON has no NaN
    return rows


def _decodings() -> Iterator[tuple[Row, Measure]]:
    recipe = "lm_tiny" if on_cpu() else "gpt2"
    for path, batch in [*((path, 64) for path in _paths()), ("auto", 1)]:
        config = load_config(recipe, _paths()[path])
        yield _about(recipe, config, path), functools.partial(decode.run, config, [batch])


def _about(recipe: str, config: Config, path: str) -> Row:
    return {"model": recipe, "parameters": costs.parameter_count(config.model), "path": path}


def _translator(through_pallas: bool) -> Row:
    """Trains the demo, and translates sentences that it never saw.

    Our kernels are used even where they are not the fastest, unless one of them has just failed its check.
    """
    with interpret("tpu") if on_cpu() else contextlib.nullcontext(), tempfile.TemporaryDirectory() as folder:
        path = "pallas" if through_pallas and _can_run("pallas") else "auto"
        settings = {"model.attention": path, "kernels.tune": path == "auto", "data.val": ""}
        if not on_cpu():
            settings |= {"model.width": 128, "model.heads": 2}  # the least that the row kernels take
        began = time.monotonic()
        loop.train(read_draft("demo", settings), folder)
        trained = time.monotonic()
        model = load(folder, tune=path == "auto")
        bleu = float(model.evaluate("demo:test")["bleu"])
    return {
        "parameters": costs.parameter_count(model.config),
        "path": path + " in the TPU interpreter" * on_cpu(),
        "train_s": trained - began,
        "evaluate_s": time.monotonic() - trained,
        "bleu": bleu,
        "wrong": bleu < LEAST_BLEU,
        "note": f"BLEU should be at least {LEAST_BLEU}" * (bleu < LEAST_BLEU),
    }


def _can_run(implementation: str) -> bool:
    return not registry.unsupported(implementation, call_of(ATTENTION["sentences"]))
