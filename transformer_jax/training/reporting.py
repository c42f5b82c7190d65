"""Progress on the terminal, metrics.jsonl, TensorBoard and the closing picture."""

import contextlib
import datetime
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from transformer_jax import files
from transformer_jax.progress import progress_bar
from transformer_jax.storage.native import reading
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.costs import utilisation
from transformer_jax.training.step import Metrics

log = logging.getLogger(__name__)

VALIDATION_LABELS = {"val_loss": "loss {:.3f}", "val_bleu": "BLEU {:.2f}", "val_bits_per_byte": "{:.3f} bits per byte"}


def read_metrics(run: RunFolder, up_to: int) -> list[dict[str, Any]]:
    """The whole lines up to a step. What a killed job wrote after its last checkpoint will be written again."""
    lines = run.metrics.read_text().split("\n")[:-1] if run.metrics.exists() else []
    with reading(run.metrics):
        return [record for record in map(json.loads, filter(None, lines)) if record["step"] <= up_to]


def has_validation(run: RunFolder, step: int) -> bool:
    return any(record["step"] == step and "val_loss" in record for record in read_metrics(run, step))


class Reporter:
    """Only the first host's is `active`."""

    def __init__(
        self, run: RunFolder, start: int, steps: int, step_tokens: float, step_flops: float, active: bool
    ) -> None:
        self.run, self.steps, self.step_tokens, self.step_flops, self.active = (
            run,
            steps,
            step_tokens,
            step_flops,
            active,
        )
        self.timed_from, self.clock = start, time.perf_counter()
        self.update_bar: Callable[[int, str], None] = lambda _done, _note: None

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        if not self.active:
            yield
            return
        start = self.timed_from
        kept = "".join(json.dumps(record) + "\n" for record in read_metrics(self.run, start))
        files.write(self.run.metrics, kept.encode())
        self.run.tensorboard.mkdir(exist_ok=True)
        # Not a SummaryWriter: its thread dies on a full disk, and its queue then blocks for ever.
        self.board = EventsWriter(os.fspath(self.run.tensorboard / "events"))
        with contextlib.closing(self.board), progress_bar("Training", self.steps, start) as self.update_bar:
            self._event(start + 1, session_log=SessionLog(status=SessionLog.START))  # hides a killed job's later steps
            self.clock = time.perf_counter()
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time that does not count against tokens/s."""
        began = time.perf_counter()
        yield
        self.clock += time.perf_counter() - began

    def step(self, step: int, metrics: Metrics, record: bool) -> None:
        pace = (step - self.timed_from) / (time.perf_counter() - self.clock)  # steps per second
        share = utilisation(pace * self.step_flops)
        note = f"loss {metrics.loss:.3f}  {pace * self.step_tokens:,.0f} tokens/s" + (
            f"  MFU {share:.1%}" if share else ""
        )
        self.update_bar(step, note)
        if not record:
            return
        speeds = {"tokens_per_second": round(pace * self.step_tokens)} | ({"utilisation": share} if share else {})
        self._write(step, {name: float(value) for name, value in metrics._asdict().items()} | speeds)
        if not sys.stderr.isatty():
            left = datetime.timedelta(seconds=round((self.steps - step) / pace))
            log.info(f"step {step}/{self.steps}  {note}  {left} left")
        self.timed_from, self.clock = step, time.perf_counter()

    def validation(self, step: int, scores: dict[str, float]) -> None:
        self._write(step, scores)
        shown = (label.format(scores[key]) for key, label in VALIDATION_LABELS.items() if key in scores)
        log.info(f"step {step}/{self.steps}  validation: {', '.join(shown)}")

    def _write(self, step: int, values: dict[str, float]) -> None:
        if self.active:
            files.append(self.run.metrics, json.dumps({"step": step, **values}).encode() + b"\n")
            self._event(step, summary=Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in values.items()]))

    def _event(self, step: int, **content: Any) -> None:
        self.board.write_event(Event(wall_time=time.time(), step=step, **content))
        self.board.flush()


def draw_curves(run: RunFolder, steps: int) -> None:
    from matplotlib.figure import Figure

    records = read_metrics(run, steps)
    panels = {"loss": {"loss": "training", "val_loss": "validation"}, "BLEU": {"val_bleu": "validation"}}
    if not any("val_bleu" in record for record in records):
        del panels["BLEU"]
    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label in curves.items():
            points = [(record["step"], record[key]) for record in records if key in record]
            if points:
                axes.plot(
                    *zip(*points, strict=True), marker="o" if len(points) < 50 else None, markersize=3, label=label
                )
        axes.set(xlabel="step", ylabel=title)
        if axes.lines:
            axes.legend()
    with files.replacing(run.curves) as file:
        figure.savefig(file, format="png", dpi=120)
