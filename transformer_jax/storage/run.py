"""A run folder: who may write to it, and whether a job is the run that it holds."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import filelock

from transformer_jax import files
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.storage import checkpoints, native
from transformer_jax.storage.folders import CHECKPOINTS, absolute
from transformer_jax.storage.native import Description


class RunFolder:
    def __init__(self, name: str | os.PathLike) -> None:
        self.name, self.path = os.fspath(name), absolute(name)
        self.checkpoints, self.tokens = self.path / CHECKPOINTS, self.path / "tokens"
        self.metrics, self.tensorboard = self.path / "metrics.jsonl", self.path / "tensorboard"
        self.weights, self.curves = self.path / native.WEIGHTS, self.path / "curves.png"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies. A bucket has no locks."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if files.is_local(self.path):
                try:
                    stack.enter_context(filelock.FileLock(os.fspath(self.path / ".lock"), timeout=0))
                except filelock.Timeout:
                    raise InputError(
                        f"another job is training in {self.name}: stop it, or choose another --workdir"
                    ) from None
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield

    def steps(self) -> list[int]:
        return checkpoints.saved_steps(self.checkpoints)

    def kind(self) -> str:
        return native.read_description(self.path).model.kind

    def resume(self, settings: dict[str, Any]) -> tuple[Description, Tokenizer] | None:
        """The run that is here, if these `settings` are its own. None if nothing here is worth keeping."""
        if not (self.path / native.DESCRIPTION).exists():
            ours = self.checkpoints, self.tokens, self.metrics, self.tensorboard, self.weights, self.curves
            self._refuse_to_overwrite([*(path.name for path in ours), "config.json"])
            return None
        description = native.read_description(self.path)
        if description.run is None:
            raise InputError(f"{self.name} holds an exported model: choose another --workdir")
        before, tokenizer_files = description.run["settings"], description.run["tokenizer"]
        changed = [key for key in before if before[key] != settings[key]]
        altered = [name for name, digest in tokenizer_files.items() if self._digest(name) != digest]
        if not changed and not altered:
            return description, native.read_tokenizer(self.path)
        if not (self.steps() or self.weights.exists() or (self.metrics.exists() and self.metrics.stat().length)):
            return None
        if not changed:
            raise InputError(f"{self.path / altered[0]} is missing or is not the tokenizer that this run trained with")
        key = changed[0]
        how = (
            "has other text or columns" if key == "data.train" else f"was {before[key]!r} and is now {settings[key]!r}"
        )
        raise InputError(
            f"{self.name} holds a different run: {key} {how}. Choose another --workdir, or delete that one."
        )

    def begin(self, description: Description, tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
        if (self.path / native.DESCRIPTION).exists():  # a run that never trained
            for name in (native.read_description(self.path).run or {})["tokenizer"]:
                (self.path / name).unlink(missing_ok=True)
        self._refuse_to_overwrite(list(tokenizer.files()))
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in tokenizer.files().items()}
        run = {"settings": settings, "tokenizer": digests}
        native.write_description(self.path, dataclasses.replace(description, run=run))
        native.write_tokenizer(self.path, tokenizer)

    def finish(self, steps: list[int], decode: DecodeConfig) -> None:
        """Makes the mean of those checkpoints the folder's model."""
        native.write_description(self.path, dataclasses.replace(native.read_description(self.path), decode=decode))
        native.write_weights(self.path, checkpoints.average_params(self.checkpoints, steps))

    def _digest(self, name: str) -> str | None:
        return hashlib.sha256((self.path / name).read_bytes()).hexdigest() if (self.path / name).exists() else None

    def _refuse_to_overwrite(self, names: list[str]) -> None:
        if found := [name for name in names if (self.path / name).exists()]:
            raise InputError(f"{self.name} is not a run folder but holds {found[0]}: choose another --workdir")
