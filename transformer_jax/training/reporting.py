"""A run's reports: metrics.jsonl, TensorBoard and the terminal."""

import contextlib
import datetime
import json
import logging
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from transformer_jax.progress import progress_bar
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.callbacks import Callback

log = logging.getLogger(__name__)

VALIDATION_LABELS = {
    "val_loss": "loss {:.3f}",
    "val_bleu": "BLEU {:.2f}",
    "val_chrf": "chrF {:.2f}",
    "val_accuracy": "accuracy {:.3f}",
    "val_f1": "F1 {:.3f}",
    "val_bits_per_byte": "{:.3f} bits per byte",
}


class MetricsFile(Callback):
    """Writes metrics.jsonl."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def on_start(self, step: int, steps: int, settings: dict[str, Any]) -> None:
        kept = self._run.read_metrics(step) if step else []  # a killed job's later steps are taken again
        self._run.reports.write(self._run.metrics, json_lines(kept))

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        self._run.reports.append(self._run.metrics, json_lines([{"step": step, **metrics}]))

    on_validation = on_step


def json_lines(records: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class TensorBoard(Callback):
    """Writes TensorBoard's events. tensorboardX's SummaryWriter would hang for ever on a full disk."""

    def __init__(self, run: RunFolder) -> None:
        self._reports = run.reports
        self._path = run.tensorboard / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"

    def on_start(self, step: int, steps: int, settings: dict[str, Any]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._reports.write(self._path, _event_record(file_version="brain.Event:2"))
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))  # hides a killed job's later steps

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write(step, summary=Summary(value=values))

    on_validation = on_step

    def _write(self, step: int, **content: Any) -> None:
        self._reports.append(self._path, _event_record(step=step, **content))


def _event_record(**fields: Any) -> bytes:
    """An event as a TFRecord: its length and its bytes, each followed by a checksum."""
    event = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))


class Console:
    """Shows every step in a progress bar on a terminal. Anywhere else, a logged step gets a line in the log."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._update_bar: Callable[[int, str], None] = lambda _step, _note: None

    @contextlib.contextmanager
    def open(self, step: int, show_bar: bool) -> Iterator[None]:
        with progress_bar("Training", self._steps, step, show_bar) as self._update_bar:
            yield

    def show_step(self, step: int, metrics: dict[str, float], steps_per_second: float, is_logged: bool) -> None:
        note = f"loss {metrics['loss']:.3f}  {metrics['tokens_per_second']:,} tokens/s"
        if "utilisation" in metrics:
            note += f"  MFU {metrics['utilisation']:.1%}"
        self._update_bar(step, note)
        if is_logged and not sys.stderr.isatty():
            time_left = datetime.timedelta(seconds=round((self._steps - step) / steps_per_second))
            log.info(f"step {step}/{self._steps}  {note}  {time_left} left")

    def show_validation(self, step: int, scores: dict[str, float]) -> None:
        """A line for each named validation set, after one for their mean."""
        for name in dict.fromkeys(key.partition("/")[2] for key in scores):
            suffix = f"/{name}" if name else ""
            labels = {key + suffix: label for key, label in VALIDATION_LABELS.items()}
            shown = [label.format(scores[key]) for key, label in labels.items() if key in scores]
            title = f"validation {name}" if name else "validation"
            log.info(f"step {step}/{self._steps}  {title}: {', '.join(shown)}")
