"""The time of `translate` or `generate` on a model with random weights, which runs to the length limit."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from transformer_jax.config.schema import Config, MeshConfig
from transformer_jax.errors import InputError, memory_advice
from transformer_jax.inference.model import Model
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.saved import SavedModel
from transformer_jax.timing import median_ms
from transformer_jax.tools import synthetic
from transformer_jax.training import costs

SENTENCE, PROMPT = 32, 128  # tokens in, and as many out


def run(config: Config, batches: Sequence[int] = (), profile: str | None = None) -> list[dict[str, Any]]:
    if config.model.kind == "encoder":
        raise InputError("an encoder-only model does not decode")
    one_device = config.mesh == MeshConfig() and jax.process_count() == 1  # as `translate` and `generate` by default
    mesh = None if one_device else make_mesh(**dataclasses.asdict(config.mesh))
    translates = config.model.kind == "encoder-decoder"
    saved = SavedModel(
        config.model,
        synthetic.params(config.model),
        synthetic.NumberTokenizer(config.model.vocab_size),
        dataclasses.replace(config.decode, extra_length=0),
    )
    model, length = (
        Model(saved, mesh, config.kernels.tune),
        min(SENTENCE if translates else PROMPT, config.model.max_length // 2),
    )
    with memory_advice("A smaller --batch needs less, and so does mesh.tensor over more devices."):
        return [_measure(model, batch, length, profile) for batch in batches or (1, 128 if translates else 64)]


def _measure(model: Model, batch: int, length: int, profile: str | None) -> dict[str, Any]:
    translates, tokenizer = model.config.kind == "encoder-decoder", model.tokenizer
    ids = np.random.default_rng(0).integers(2, tokenizer.vocab_size, (batch, length - translates))
    texts = tokenizer.decode(ids.tolist())
    if translates:
        call = functools.partial(model.translate, texts, warn=False)
    else:
        call = functools.partial(model.generate, texts, length, temperature=0)
    began = time.perf_counter()
    lengths = list(map(len, tokenizer.encode(call())))
    first = time.perf_counter() - began
    ms = median_ms(call, repeats=3, sample_seconds=0)  # every host must make the same number of calls
    prefill_ms = decoding_speed = None
    if not translates:  # the prefill is the time to the first token
        first_token = functools.partial(model.generate, texts, 1, temperature=0)
        prefill_ms = median_ms(first_token, repeats=3, sample_seconds=0)
        decoding_speed = round((sum(lengths) - batch) / (ms - prefill_ms) * 1e3) if ms > prefill_ms else None
    if profile:
        with jax.profiler.trace(profile):
            call()
    beams = model.decode.beams if translates else 1
    return {
        "device": f"{model.mesh.size} x {jax.devices()[0].device_kind}",
        "dtype": str(model.config.compute_dtype),
        "batch": batch,
        "beams": beams,
        "length": length,
        "compile_s": max(first - ms / 1e3, 0),
        "ms": ms,
        "step_ms": ms / max(*lengths, 1),
        "tokens_per_second": round(sum(lengths) / ms * 1e3),
        "prefill_ms": prefill_ms,
        "decode_tokens_per_second": decoding_speed,
        "utilisation": costs.utilisation(costs.decoding_flops(model.config, length, lengths, beams) / ms * 1e3),
        "peak_memory_mib": costs.peak_memory() >> 20,
    }
