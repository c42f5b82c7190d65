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

from transformer_jax.api import load
from transformer_jax.config import Config, load_config
from transformer_jax.config.recipes import read_draft
from transformer_jax.errors import DeviceLostError, first_line, is_out_of_memory
from transformer_jax.kernels.attention import interpret, registry
from transformer_jax.tools.benchmark import decode, kernels, train
from transformer_jax.tools.benchmark.attention import call_of, on_cpu
from transformer_jax.tools.workloads import ATTENTION
from transformer_jax.training import costs, driver

log = logging.getLogger(__name__)

Row = dict[str, Any]
Measure = Callable[[], list[Row]]  # a benchmark that gives one row

PACKAGES = ("transformer-jax", "jax", "jaxlib", "flax")
FIRST_STEP_TOLERANCES = {"first_loss": 0.002, "first_gradient_norm": 0.02}  # between kernels, in bfloat16
LEAST_BLEU = 90  # the translator's; with right kernels it reaches about 100


class Limits(NamedTuple):
    """Time limits in seconds, which keep the whole check under 3 minutes on a CPU and 8 on an accelerator."""

    kernels: float
    attention: float
    last_start: float  # no measurement begins later than this


LIMITS = {
    "cpu": Limits(kernels=100, attention=25, last_start=165),
    "accelerator": Limits(kernels=100, attention=70, last_start=400),
}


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
    pallas_rows = [row for row in report["kernels"] if row["kernel"].startswith("pallas")]
    pallas_ran = any(row["error"] is not None for row in pallas_rows)
    pallas_is_right = pallas_ran and not any(row["wrong"] for row in pallas_rows)
    report["translator"] = attempt({"model": "demo"}, lambda: [_translator(through_pallas=pallas_is_right)])
    log.info("Timing attention.")
    report["attention"] = kernels.time_attention(limits.attention)
    log.info("Timing a training step.")
    report["train"] = _with_first_steps_compared([attempt(about, measure) for about, measure in _steps()])
    log.info("Timing decoding.")
    report["decode"] = [attempt(about, measure) for about, measure in _decodings()]


def rows_of(report: Mapping[str, Any]) -> Iterator[tuple[str, Row]]:
    """Yields each result with the name of its part."""
    for part, results in report.items():
        if part == "machine" or not results:
            continue
        for row in results if isinstance(results, list) else [results]:
            yield part, row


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
    """Runs a measurement without its logging. A failure becomes a row too, so that the other parts still run."""
    logger = logging.getLogger("transformer_jax")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return {"wrong": False, "note": ""} | measure()[0]
    except DeviceLostError:
        raise
    except Exception as error:
        return {"wrong": not is_out_of_memory(error), "note": f"{type(error).__name__}: {first_line(error)}"}
    finally:
        logger.setLevel(level)


def _paths() -> dict[str, dict[str, Any]]:
    """Returns the settings of each path: the default, and on an accelerator the best one without our kernels."""
    if on_cpu():
        return {"auto": {}}
    vendor = next((name for name in ("cudnn", "splash") if _can_run(name)), "xla")
    return {"auto": {}, vendor: {"model.attention": vendor, "model.row_kernels": False}}


def _steps() -> Iterator[tuple[Row, Measure]]:
    """Yields a description and a measurement of a training step on each path."""
    recipe = "tiny" if on_cpu() else "base"
    settings: dict[str, Any] = {"model.dtype": "auto"}  # on a CPU, bfloat16 would call for interpreted kernels
    if not on_cpu():
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        tokens_per_device = 32_768 if memory > 32 * 2**30 else 8192
        settings["train.batch_tokens"] = tokens_per_device * jax.device_count()
    for path, path_settings in _paths().items():
        config = load_config(recipe, settings | path_settings)
        yield _about(recipe, config, path), functools.partial(train.run, config)


def _with_first_steps_compared(rows: list[Row]) -> list[Row]:
    """Marks the rows wrong unless their losses and gradient norms agree: every path takes the same first step."""
    for name, tolerance in FIRST_STEP_TOLERANCES.items():
        values = [row[name] for row in rows if name in row]
        if not all(math.isclose(value, values[0], rel_tol=tolerance) for value in values):
            fault = {"wrong": True, "note": f"the paths' {name} differs: {values}"}
            return [row | fault | dict.fromkeys(FIRST_STEP_TOLERANCES) for row in rows]  # JSON has no NaN
    return rows


def _decodings() -> Iterator[tuple[Row, Measure]]:
    """Yields a description and a measurement of a batch of prompts on each path, and then of a single prompt."""
    recipe = "lm_tiny" if on_cpu() else "gpt2"
    paths = _paths()
    cases = [(path, 64) for path in paths] + [("auto", 1)]
    for path, batch in cases:
        config = load_config(recipe, paths[path])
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
        driver.train(read_draft("demo", settings), folder)
        trained = time.monotonic()
        model = load(folder, tune=path == "auto")
        bleu = float(model.evaluate("demo:test")["bleu"])
    return {
        "parameters": costs.parameter_count(model.config),
        "path": f"{path} in the TPU interpreter" if on_cpu() else path,
        "train_s": trained - began,
        "evaluate_s": time.monotonic() - trained,
        "bleu": bleu,
        "wrong": bleu < LEAST_BLEU,
        "note": f"BLEU should be at least {LEAST_BLEU}" if bleu < LEAST_BLEU else "",
    }


def _can_run(implementation: str) -> bool:
    return not registry.unsupported(implementation, call_of(ATTENTION["sentences"]))
