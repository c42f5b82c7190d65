"""A run folder: its files, and who may write to them. docs/format.md describes it."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage import native
from transformer_jax.storage.native import Description, Finish
from transformer_jax.storage.reports import BucketReports, Reports
from transformer_jax.storage.run_lock import FLOCK, RunLock
from transformer_jax.storage.saved import reading
from transformer_jax.storage.validations import Validations
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.weights import lazy, lora


def averaged_steps(last: int, count: int, every: int) -> list[int]:
    """The `count` steps of a mean: `last` and the regular ones before it. No preemption or early best changes them."""
    regular = range(every, last, every)
    first = max(0, len(regular) - (count - 1))
    return [*regular[first:], last]


class RunFolder:
    """A run's files. Orbax is slow to import, so only the methods that need it import it."""

    def __init__(self, name: str | os.PathLike) -> None:
        self.name = os.fspath(name)
        self.path = files.absolute(name)
        self.checkpoints = self.path / "checkpoints"
        self.tokens = self.path / "tokens"
        self.metrics = self.path / "metrics.jsonl"
        self.validations = self.path / "validations.json"
        self.skipped = self.path / "skipped.json"
        self.tensorboard = self.path / "tensorboard"
        self.curves = self.path / "curves.png"
        self.kernels = self.path / "kernels.json"
        self.weights = self.path / native.WEIGHTS
        self.lock = RunLock(self.path, self.name)
        self.reports = (Reports if files.is_local(self.path) else BucketReports)(self.lock.check)

    @property
    def _written_names(self) -> list[str]:
        """All that training writes besides the description and the tokenizer."""
        reports = self.metrics, self.validations, self.skipped, self.tensorboard, self.curves, self.kernels
        return [path.name for path in (self.checkpoints, self.tokens, self.weights, *reports)]

    def description(self) -> Description | None:
        """The description of the run that is here, or None if one may begin here. Any other folder is refused."""
        if not (self.path / native.DESCRIPTION).exists():
            flock = self.path / FLOCK
            users_lock = [FLOCK] if flock.exists() and flock.stat().length else []
            self._refuse_to_overwrite([*self._written_names, "config.json", *users_lock])
            return None
        description = native.read_description(self.path)
        if description.run is None:
            raise InputError(f"{self.name} holds an exported model: choose another --workdir")
        return description

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the right to write. A folder that a live job holds is refused."""
        if "\\" in self.path.as_posix():  # TensorStore takes it for a slash, and would write outside the run
            raise InputError(f"{self.path} has a backslash in it, which checkpoints cannot: choose another --workdir")
        description = self.description()  # another's folder is refused before anything in it is touched
        is_new = files.is_local(self.path) and not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.lock.held())
            if is_new:
                stack.callback(self._remove_if_unused)
            if description:
                files.remove_partial(self.path, [native.DESCRIPTION, *description.tokenizer, *self._written_names])
            yield

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint."""
        from transformer_jax.storage import checkpoints

        return checkpoints.saved_steps(self.checkpoints)

    def average_params(self, steps: list[int]) -> PyTree:
        """The mean of those checkpoints' parameters, still unread. A LoRA run's, which are small, are in memory."""
        from transformer_jax.storage.checkpoint_weights import average_params

        if native.read_description(self.path).lora:
            return lora.mean([lazy.in_memory(average_params(self.checkpoints, [step])) for step in steps])
        return average_params(self.checkpoints, steps)

    def has_trained(self) -> bool:
        """Whether anything here would be lost to another run."""
        return bool(self.steps()) or self.weights.exists() or any(record["step"] for record in self.read_metrics())

    def last_finish(self) -> Finish | None:
        """How the folder's model was made, if it has one."""
        run = native.read_description(self.path).run
        if not (run and run.finish and self.weights.exists()):
            return None
        return dataclasses.replace(run.finish, step=run.finish.step or self._last_step())

    def superseded_step(self) -> int | None:
        """The step at which the folder's model was finished, if training has gone on since."""
        finish = self.last_finish()
        return finish.step if finish and self._last_step() > finish.step else None

    def begin(self, description: Description, tokenizer: Tokenizer) -> None:
        """Makes this the folder of a new run, in place of any that never trained."""
        self.lock.check()
        before = self.description()
        replaced = before.tokenizer if before else {}
        self._refuse_to_overwrite([name for name in description.tokenizer if name not in replaced])
        for name in replaced:
            (self.path / name).unlink(missing_ok=True)
        native.write_description(self.path, description)
        native.write_tokenizer(self.path, tokenizer)

    def update(self, description: Description) -> None:
        """Stores the settings that a resumed run goes on with."""
        assert description.run
        self.lock.check()
        run = dataclasses.replace(description.run, finish=self.last_finish())
        native.write_description(self.path, dataclasses.replace(description, run=run))

    def finish(self, finish: Finish) -> None:
        """Makes the mean of some checkpoints the folder's model. The one before stays until this one is whole."""
        self.lock.check()
        native.write_weights(self.path, self.average_params(finish.checkpoints))
        description = native.read_description(self.path)
        assert description.run
        run = dataclasses.replace(description.run, finish=finish)
        native.write_description(self.path, dataclasses.replace(description, run=run))

    def read_metrics(self, up_to: float = float("inf")) -> list[dict[str, Any]]:
        """The whole lines up to a step. What a killed job wrote after its last checkpoint will be written again."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        with reading(self.metrics):
            return [record for record in map(json.loads, filter(None, lines)) if record["step"] <= up_to]

    def has_logged_validation(self, step: int) -> bool:
        return any(record["step"] == step and "val_loss" in record for record in self.read_metrics())

    def read_validations(self, up_to: int) -> Validations:
        if not self.validations.exists():
            return Validations()
        with reading(self.validations):
            record = json.loads(self.validations.read_bytes())
            scores = {int(step): float(score) for step, score in record["scores"].items() if int(step) <= up_to}
            return Validations(**record | {"scores": scores})

    def write_validations(self, validations: Validations) -> None:
        self.reports.write(self.validations, json.dumps(dataclasses.asdict(validations), indent=2).encode() + b"\n")

    def _last_step(self) -> int:
        """The last checkpoint's step, by the folders' names alone, which needs no Orbax."""
        names = [path.name for path in self.checkpoints.iterdir()] if self.checkpoints.exists() else []
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def _remove_if_unused(self) -> None:
        """A command that is refused, say for a mistyped corpus, leaves no folder behind."""
        if all(path.name in self.lock.file_names for path in self.path.iterdir()):
            self.path.rmtree()

    def _refuse_to_overwrite(self, names: list[str]) -> None:
        if found := [name for name in names if (self.path / name).exists()]:
            raise InputError(f"{self.name} is not a run folder but holds {found[0]}: choose another --workdir")
