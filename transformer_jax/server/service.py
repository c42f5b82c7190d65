"""`Service`: what the routes of each kind of model have in common."""

import abc
import dataclasses
import reprlib

from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.checks import SomeTask
from transformer_jax.inference.model import Model
from transformer_jax.server.dispatcher import AnyEngine
from transformer_jax.server.endpoint import Handler
from transformer_jax.server.errors import ApiError


class Service(abc.ABC):
    """The routes of a model, and the engine behind them. Warm the model up for the same `capacity`."""

    def __init__(self, model: Model, name: str, capacity: Capacity) -> None:
        self.model = model
        self.name = name
        self.capacity = capacity

    @property
    @abc.abstractmethod
    def routes(self) -> dict[str, Handler]:
        """The handler for each path."""

    @abc.abstractmethod
    def new_engine(self) -> AnyEngine: ...

    @property
    def rows(self) -> int:
        """The most texts that the engine works on at once."""
        return self.capacity.rows

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"there is no model {reprlib.repr(name)} here: this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def within_context(self, task: SomeTask) -> SomeTask:
        """The task, whose checks now refuse what is longer than the server's context."""
        return dataclasses.replace(task, max_length=self.capacity.context)
