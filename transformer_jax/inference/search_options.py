"""The options that `translate` and `evaluate` share, and their checks. One that would have no effect is refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.decoding.sampling import Sampling
from transformer_jax.errors import InputError


class SearchOptions(TypedDict, total=False):
    """The keywords that `Model.translate` and `Model.evaluate` share. One that is None is left to the model."""

    # Each of these replaces the `decode` setting of its name.
    alpha: float | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    max_tokens: int | None
    extra_length: int | None
    min_tokens: int | None
    no_repeat_ngram_size: int | None
    repetition_penalty: float | None
    split_sentences: bool | None

    # Any of these three turns sampling on, in place of beam search.
    temperature: float | None
    top_k: int | None
    top_p: float | None

    seed: int | None
    target_prefix: str | None  # every translation starts with it
    skip_bad_lines: bool  # a line that cannot be translated gets an empty translation, and stops nothing


_DECODE_SETTINGS = {field.name for field in dataclasses.fields(DecodeConfig)}
_ONLY_FOR_BEAMS = ("alpha", "length_penalty", "early_stopping")


def chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that ask for something."""
    if unknown := sorted(options.keys() - SearchOptions.__annotations__.keys()):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if not given.get("skip_bad_lines"):
        given.pop("skip_bad_lines", None)
    return given


def decode_with(decode: DecodeConfig, given: Mapping[str, Any], n_best: int) -> DecodeConfig:
    """A model's settings, changed by the `chosen` options."""
    settings = {name: value for name, value in given.items() if name in _DECODE_SETTINGS}
    settings.setdefault("beams", max(decode.beams, n_best))
    if "alpha" in given:
        if "length_penalty" in given:
            raise InputError("alpha and length_penalty are two ways to favour length: give only one")
        settings["length_penalty"] = None
    try:
        decode = dataclasses.replace(decode, **settings)
    except ValueError as error:
        raise InputError(str(error)) from None

    if "max_tokens" in given and "extra_length" not in given:  # the caller's limit stands in place of the model's
        decode = dataclasses.replace(decode, extra_length=min(given["max_tokens"], 10**6))
    idle = [name for name in ("alpha", "early_stopping") if name in given]
    if idle and decode.beams == 1:
        raise InputError(f"{idle[0]} does nothing in greedy decoding: give more than one beam, or leave it out")
    if "early_stopping" in given and decode.length_penalty is None:
        raise InputError("early_stopping belongs to transformers' beam search: give a length_penalty too")
    if "min_tokens" in given and decode.max_tokens and decode.min_tokens >= decode.max_tokens:
        raise InputError(
            f"min_tokens={decode.min_tokens} leaves no room for the end token in max_tokens={decode.max_tokens}"
        )
    if decode.beams < n_best:
        raise InputError(f"the {n_best} best translations need at least {n_best} beams, not {decode.beams}")
    return decode


def sampling_of(given: Mapping[str, Any], n_best: int) -> Sampling | None:
    """How the `chosen` options have tokens drawn, or None for beam search."""
    settings = {name: given[name] for name in Sampling._fields if name in given}
    if not settings:
        if "seed" in given:
            raise InputError("beam search draws nothing, so a seed needs a temperature, top_k or top_p")
        return None
    unused = [name for name in _ONLY_FOR_BEAMS if name in given]
    unused += [name for name, count in {"beams": given.get("beams", 1), "n_best": n_best}.items() if count != 1]
    if unused:
        raise InputError(f"{unused[0]} is for beam search, and {next(iter(settings))} for sampling: give only one")
    return Sampling(**settings).checked()
