"""Progress on the terminal, metrics.jsonl and TensorBoard."""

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
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.costs import utilisation
from transformer_jax.training.step import Metrics

log = logging.getLogger(__name__)

VALIDATION_LABELS = {
    "val_loss": "loss {:.3f}",
    "val_bleu": "BLEU {:.2f}",
    "val_chrf": "chrF {:.2f}",
    "val_bits_per_byte": "{:.3f} bits per byte",
}


class Reporter:
    """Only the first host's is `active`."""

    def __init__(
        self, run: RunFolder, start: int, steps: int, step_tokens: float, step_flops: float, active: bool
    ) -> None:
        self.run = run
        self.steps = steps
        self.step_tokens = step_tokens
        self.step_flops = step_flops
        self.active = active
        self.timed_from = start
        self.clock = time.perf_counter()
        self.update_bar: Callable[[int, str], None] = lambda _done, _note: None

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        if not self.active:
            yield
            return
        start = self.timed_from
        kept = "".join(json.dumps(record) + "\n" for record in self.run.read_metrics(start)) if start else ""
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

    def validation(self, step: int, scores: dict[str, float], record: bool) -> None:
        if record:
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
