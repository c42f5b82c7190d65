"""`Ensemble`: several translators with one vocabulary, at work as one model."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from transformer_jax.engine import ModelSizes
from transformer_jax.engine.ensemble import EnsembleRunner, mean_log_probs
from transformer_jax.engine.runners import Runner
from transformer_jax.errors import InputError
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.model import Model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import Translation
from transformer_jax.tokenizers.base import common_length


class Ensemble(Model):
    """Translators that `translate`, `evaluate` and `score` together, by the mean of their probabilities of each token.

    They may differ in shape. The `decode` settings, prefixes, languages and columns are the first one's.

    Args:
        members: The models.
        names: What messages call them.
    """

    def __init__(self, members: Iterable[Model], names: Sequence[str] = ()) -> None:
        self.members = tuple(members) if isinstance(members, Iterable) else ()
        if not self.members or not all(isinstance(member, Model) for member in self.members):
            raise InputError("an ensemble needs a list of one or more models")
        names = names or [f"model {number + 1}" for number in range(len(self.members))]
        if not isinstance(names, Sequence) or len(names) != len(self.members):
            raise InputError(f"an ensemble of {len(self.members)} model(s) needs as many names, not {names!r}")
        _check_members(self.members, names)
        first = self.members[0]
        config = dataclasses.replace(
            first.config,
            max_length=min(member.config.max_length for member in self.members),
            vocab_size=min(member.config.vocab_size for member in self.members),
        )
        saved = SavedModel(config, {}, first.tokenizer, first.decode, first.columns, prefixes=first.prefixes)
        super().__init__(saved, first.mesh)
        self._places = [place for member in self.members for place in member._places]

    @property
    def params(self) -> PyTree:
        """The members' weights, as `module` takes them."""
        return _by_member(member.params for member in self.members)

    @params.setter
    def params(self, params: PyTree) -> None:
        for member, own in zip(self.members, _of_members(params), strict=True):
            member.params = own

    @property
    def module(self) -> "EnsembleModule":
        modules = tuple(member.module for member in self.members)
        return EnsembleModule(modules, tuple(member.config.vocab_size for member in self.members))

    def attention(self, text: str, *, source_language: str = "", target_language: str = "") -> NoReturn:
        raise InputError("an ensemble has no attention of its own: ask one of its `members`")

    @contextlib.contextmanager
    def computing(self) -> Iterator[DeviceModel]:
        with contextlib.ExitStack() as stack:
            members = [stack.enter_context(member.computing()) for member in self.members]
            yield _DeviceEnsemble(self.module, members, self.config.max_length)


class EnsembleModule(nn.Module):
    """A translator whose logits are the logarithm of its members' mean probability."""

    members: tuple[nn.Module, ...]
    vocab_sizes: tuple[int, ...]

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Float[Array, "batch length vocab"]:
        return mean_log_probs([member(*inputs, **named_inputs) for member in self.members], self.vocab_sizes)


class _DeviceEnsemble(DeviceModel):
    """Models that are on their devices already. It shares their weights."""

    def __init__(self, module: EnsembleModule, members: Sequence[DeviceModel], max_length: int) -> None:
        self.module = module
        self.mesh = members[0].mesh
        self.variables = {"params": _by_member(member.variables["params"] for member in members)}
        self._members = members
        self._vocab_sizes = module.vocab_sizes
        self._max_length = max_length

    @property
    def decoding_variables(self) -> PyTree:
        return tuple(member.decoding_variables for member in self._members)

    @property
    def sizes(self) -> ModelSizes:
        """Those of one model with all the members' layers, each as wide as the widest."""
        sizes = [member.sizes for member in self._members]
        widest = ModelSizes(*map(max, zip(*sizes, strict=True)))
        return widest._replace(layers=sum(size.layers for size in sizes), vocab_size=min(self._vocab_sizes))

    def runner(self, start_token: int | None, length: int) -> Runner:
        runners = tuple(member.runner(start_token, length) for member in self._members)
        return EnsembleRunner(
            self.module, self._max_length, start_token, members=runners, vocab_sizes=self._vocab_sizes
        )


def _by_member(params: Iterable[PyTree]) -> PyTree:
    """Under the names that Flax gives to the members of an `EnsembleModule`."""
    return {f"members_{number}": own for number, own in enumerate(params)}


def _of_members(params: PyTree) -> list[PyTree]:
    return [params[name] for name in _by_member(params)]


def _check_members(members: Sequence[Model], names: Sequence[str]) -> None:
    for member, name in zip(members, names, strict=True):
        member.require(Translation, f"{name}: an ensemble")
        if difference := _difference(members[0], member):
            raise InputError(f"{names[0]} and {name} cannot be an ensemble: {difference}")


def _difference(first: Model, other: Model) -> str:
    """Why two translators cannot read and write the same tokens, if they cannot."""
    pieces, other_pieces = (model.tokenizer.pieces(range(model.tokenizer.vocab_size)) for model in (first, other))
    if pieces != other_pieces:
        return (
            f"their vocabularies, of {len(pieces):,} and {len(other_pieces):,} pieces, differ from id "
            f"{common_length(pieces, other_pieces):,} on. Train one with the other's: --config.data.tokenizer=MODEL"
        )
    if first.config.start_token != other.config.start_token:
        return f"model.start_token is {first.config.start_token} in one and {other.config.start_token} in the other"
    if first.tokenizer.keeps_placeholders != other.tokenizer.keeps_placeholders:
        return "only one has learned to keep placeholders"
    if first.mesh != other.mesh:
        return "they are on different meshes"
    return ""
