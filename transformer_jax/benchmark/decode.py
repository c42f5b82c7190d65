"""The time of `translate` or `generate` on a model with random weights, which runs to the length limit."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from transformer_jax.benchmark.synthetic import NumberTokenizer
from transformer_jax.benchmark.timing import median_ms
from transformer_jax.config.schema import Config
from transformer_jax.errors import InputError
from transformer_jax.inference.model import Model
from transformer_jax.models import initial_params
from transformer_jax.storage.saved import SavedModel
from transformer_jax.training import costs

SENTENCE, PROMPT = 32, 128  # tokens in, and as many out


def run(config: Config, batches: Sequence[int] = (), profile: str | None = None) -> list[dict[str, Any]]:
    if config.model.kind == "encoder":
        raise InputError("an encoder-only model does not decode")
    translates, tokenizer = config.model.kind == "encoder-decoder", NumberTokenizer(config.model.vocab_size)
    params = jax.device_get(jax.jit(initial_params, static_argnums=0)(config.model, jax.random.key(0)))
    model = Model(SavedModel(config.model, params, tokenizer, dataclasses.replace(config.decode, extra_length=0)))
    length, rows = min(SENTENCE if translates else PROMPT, config.model.max_length // 2), []
    for batch in batches or (1, 128 if translates else 64):
        ids = np.random.default_rng(0).integers(2, tokenizer.vocab_size, (batch, length - translates))
        texts = tokenizer.decode(ids.tolist())
        if translates:
            call = functools.partial(model.translate, texts, warn=False)
        else:
            call = functools.partial(model.generate, texts, length, temperature=0)
        began = time.perf_counter()
        tokens = sum(map(len, tokenizer.encode(call())))
        first, ms = time.perf_counter() - began, median_ms(call, repeats=3)
        if profile:
            with jax.profiler.trace(profile):
                call()
        rows.append(
            {
                "device": jax.local_devices()[0].device_kind,
                "dtype": str(config.model.compute_dtype),
                "batch": batch,
                "beams": config.decode.beams if translates else 1,
                "length": length,
                "compile_s": max(first - ms / 1e3, 0),
                "ms": ms,
                "tokens_per_second": round(tokens / ms * 1e3),
                "peak_memory_mib": costs.peak_memory() >> 20,
            }
        )
    return rows
