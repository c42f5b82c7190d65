"""The time of `translate` or `generate` on a model with random weights, which runs to the length limit."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer_jax.config.draft import with_values
from transformer_jax.config.schema import Config, MeshConfig, inference_dtype
from transformer_jax.errors import InputError, memory_advice
from transformer_jax.inference.model import Model
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import task_class
from transformer_jax.timing import median_ms
from transformer_jax.tools import synthetic
from transformer_jax.training import costs

MEMORY_ADVICE = "A smaller --batch needs less, and so does mesh.tensor over more devices."


class Workload(NamedTuple):
    """What a model is asked to decode."""

    translates: bool
    length: int  # tokens in, and as many out
    beams: int
    batches: tuple[int, ...]  # the default sizes


def workload_for(config: Config) -> Workload:
    """Returns beam search on sentences for a translator, and greedy generation from prompts for a language model."""
    if "decoder" not in config.model.stacks:
        raise InputError("an encoder-only model does not decode")
    longest = config.model.max_length // 2
    if task_class(config.model).translates:
        return Workload(translates=True, length=min(32, longest), beams=config.decode.beams, batches=(1, 128))
    return Workload(translates=False, length=min(128, longest), beams=1, batches=(1, 64))


def run(config: Config, batches: Sequence[int] = (), profile: str | None = None) -> list[dict[str, Any]]:
    """Returns a row of figures for each batch size. `profile` is a folder for a trace."""
    workload = workload_for(config)
    model = _random_model(with_values(config, {"model.dtype": inference_dtype(config.model.dtype)}))
    with memory_advice(MEMORY_ADVICE):
        return [_measure(model, workload, batch, profile) for batch in batches or workload.batches]


def _random_model(config: Config) -> Model:
    one_device = config.mesh == MeshConfig() and jax.process_count() == 1  # as `translate` and `generate` by default
    mesh = None if one_device else make_mesh(**dataclasses.asdict(config.mesh))
    saved = SavedModel(
        config.model,
        synthetic.params(config.model),
        synthetic.NumberTokenizer(config.model.vocab_size),
        dataclasses.replace(config.decode, extra_length=0, max_tokens=None),
    )
    return Model(saved, mesh, config.kernels.tune)


def _measure(model: Model, workload: Workload, batch: int, profile: str | None) -> dict[str, Any]:
    text_length = workload.length - 1 if workload.translates else workload.length  # a source gains an end token
    ids = np.random.default_rng(0).integers(2, model.tokenizer.vocab_size, (batch, text_length))
    texts = model.tokenizer.decode(ids.tolist())
    if workload.translates:
        decode = functools.partial(model.translate, texts, warn=False)
    else:
        decode = functools.partial(model.generate, texts, workload.length, temperature=0)

    began = time.perf_counter()
    output_lengths = [len(output) for output in model.tokenizer.encode(decode())]
    first_call_seconds = time.perf_counter() - began
    ms = _median_ms(decode)

    prefill_ms = None
    decode_speed = None
    if not workload.translates:  # the prefill is the time to the first token
        prefill_ms = _median_ms(functools.partial(model.generate, texts, 1, temperature=0))
        if ms > prefill_ms:
            decode_speed = round((sum(output_lengths) - batch) / (ms - prefill_ms) * 1e3)
    if profile:
        with jax.profiler.trace(profile):
            decode()

    flops = costs.decoding_flops(model.config, workload.length, output_lengths, workload.beams)
    return {
        "device": f"{model.mesh.size} x {jax.devices()[0].device_kind}",
        "dtype": str(model.config.compute_dtype),
        "batch": batch,
        "beams": workload.beams,
        "length": workload.length,
        "compile_s": max(first_call_seconds - ms / 1e3, 0),
        "ms": ms,
        "step_ms": ms / max(*output_lengths, 1),
        "tokens_per_second": round(sum(output_lengths) / ms * 1e3),
        "prefill_ms": prefill_ms,
        "decode_tokens_per_second": decode_speed,
        "utilisation": costs.utilisation(flops / ms * 1e3),
        "peak_memory_mib": costs.peak_memory() >> 20,
    }


def _median_ms(call: Callable[[], Any]) -> float:
    return median_ms(call, repeats=3, sample_seconds=0)  # a fixed count: every host must make the same calls
