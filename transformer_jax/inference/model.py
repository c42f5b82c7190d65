"""`tj.load`, and what it returns."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, PyTree

from transformer_jax import sharding
from transformer_jax.config.schema import MeshConfig
from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.dataset import evaluation_dataset
from transformer_jax.decoding.sampling import Sampling
from transformer_jax.errors import InputError
from transformer_jax.inference import generate, inspect, score, search, translate
from transformer_jax.inference.shapes import Where, encode_within, line_number
from transformer_jax.inference.weights import inference_variables, with_output_matrix
from transformer_jax.models import ModelConfig, build
from transformer_jax.storage.folders import load_model
from transformer_jax.storage.saved import SavedModel

SCORING_TOKENS = 2048  # in a batch
TRIAL_LENGTH = 256
MASK_TEXT = "[MASK]"


class Model:
    """A trained model with its tokenizer. `module.apply({"params": params}, ...)` runs it as a plain Flax module."""

    def __init__(self, saved: SavedModel, mesh: Mesh | None = None) -> None:
        self.config, self.params, self.tokenizer, self.decode = (
            saved.config,
            saved.params,
            saved.tokenizer,
            saved.decode,
        )
        self.module, self.columns = build(saved.config), saved.columns
        self.mesh = mesh or sharding.make_mesh(devices=jax.local_devices()[:1])

    def __setattr__(self, name: str, value: object) -> None:
        for derived in "_variables", "_decoding_variables":
            self.__dict__.pop(derived, None)
        super().__setattr__(name, value)

    @functools.cached_property
    def _variables(self) -> PyTree:
        return inference_variables(self.params, self.config, self.mesh)

    @functools.cached_property
    def _decoding_variables(self) -> PyTree:
        return with_output_matrix(self._variables, self.config, self.mesh)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """What is in force whenever the model computes: its mesh."""
        with jax.set_mesh(self.mesh):
            yield

    def require(self, kind: str, action: str) -> None:
        """Raises unless the model is of the `kind` that `action` needs."""
        if self.config.kind != kind:
            raise InputError(f"{action} needs a model of the kind {kind}, and this one's is {self.config.kind}")

    def translate(
        self,
        lines: Sequence[str],
        beams: int | None = None,
        prefix: str = "",
        *,
        where: Where = line_number,
        warn: bool = True,
    ) -> list[str]:
        """One translation for each line, in order. `prefix` goes before every line, as T5 needs."""
        self.require("encoder-decoder", "translating")
        if isinstance(lines, str):
            raise TypeError("give a list of strings, not one string")
        try:
            decode = self.decode if beams is None else dataclasses.replace(self.decode, beams=beams)
        except ValueError as error:
            raise InputError(str(error)) from None
        with self._computing():
            return translate.translate(
                self.config, self._decoding_variables, self.tokenizer, decode, list(lines), prefix, where, warn
            )

    def generate(
        self,
        prompts: Sequence[str],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        where: Where = line_number,
        repeats: collections.Counter[int] | None = None,
    ) -> list[str]:
        """The continuation of each prompt, without the prompt. Temperature 0 is greedy.

        What is None is as an imported model's own settings say, or else temperature 1 with no top-k or top-p.
        It stops at an end token, or after `max_tokens`: by default 128, or as many as the model has room for. Calls
        that share one Counter as `repeats` draw as if their prompts were one list.
        """
        how, repeats = Sampling(temperature, top_k, top_p), collections.Counter() if repeats is None else repeats
        found = dict(self._generate(prompts, max_tokens, how, seed, where, repeats))
        return [found[index] for index in range(len(prompts))]

    def stream(
        self,
        prompt: str,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> Iterator[str]:
        """`generate` for one prompt, in pieces as they come."""
        shown, text, how = 0, "", Sampling(temperature, top_k, top_p)
        for _, text in self._generate(
            [prompt], max_tokens, how, seed, lambda _: "the prompt", collections.Counter(), 1
        ):
            whole = text.rstrip("\ufffd")  # a character may still be waiting for its other bytes
            if len(whole) > shown:
                yield whole[shown:]
                shown = len(whole)
        yield text[shown:]

    def _generate(self, *arguments: Any) -> Iterator[tuple[int, str]]:
        self.require("decoder", "generating")
        with self._computing():
            found = generate.generate(self.config, self._decoding_variables, self.tokenizer, *arguments)
        while True:
            with self._computing():  # left before each yield, so that the caller's own code stays off it
                item = next(found, None)
            if item is None:
                return
            yield item

    def hidden_states(self, texts: Sequence[str]) -> list[Float[np.ndarray, "tokens width"]]:
        """An encoder's last layer for each text, `[tokens, width]`, with its start and end tokens."""
        self.require("encoder", "giving hidden states")
        with self._computing():
            return list(inspect.hidden_states(self.config, self._variables, self._masked_ids(texts)))

    def fill_masks(self, texts: Sequence[str]) -> list[str]:
        """Each text with every `[MASK]` replaced by its likeliest token."""
        self.require("encoder", "filling masks")
        with self._computing():
            return inspect.fill_masks(self.config, self._variables, self.tokenizer, self._masked_ids(texts))

    def _masked_ids(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer, sequences = self.tokenizer, []
        encode_within(tokenizer, texts, self.config.max_length - 2, line_number)
        for text in texts:
            # The space before a word is part of its token.
            first, *rest = tokenizer.encode(text.replace(f" {MASK_TEXT}", MASK_TEXT).split(MASK_TEXT))
            masked = [token for ids in rest for token in (tokenizer.mask_id, *ids) if token is not None]
            sequences.append([tokenizer.start_id, *first, *masked, tokenizer.end_id])
        return sequences

    def attention(self, text: str) -> dict[str, inspect.AttentionMap]:
        """The model's "encoder", "decoder" and "cross" attention, as far as it has them.

        Each has `weights [layers, heads, queries, keys]` and the tokens `queries` and `keys`. A translator attends
        while it translates `text`.
        """
        config, tokenizer = self.config, self.tokenizer
        ids = encode_within(tokenizer, [text], config.max_length - 1, lambda _: "the text")[0]
        if config.kind == "encoder":
            sequences = self._masked_ids([text])
        elif config.kind == "decoder":
            sequences = [tokenizer.as_prompt(ids)]
        else:
            source = [*ids, tokenizer.end_id]
            with self._computing():
                found = search.translate_ids(config, self._decoding_variables, tokenizer, self.decode, {0: source})
            sequences = [source, found[0]]
        with self._computing():
            return inspect.attention_maps(config, self._variables, tokenizer, *sequences)

    def evaluate(
        self, corpus: str, prefix: str = "", columns: str = "", beams: int | None = None
    ) -> dict[str, float | str]:
        """`perplexity` and `bits_per_byte` on a CORPUS, and for a translator `bleu`, `chrf` and their signatures.

        Without `columns`, it takes those that the model was trained on if the corpus has them, or else the first.
        """
        if prefix or beams:
            self.require("encoder-decoder", "a prefix or a beam")
        opened = open_corpus(corpus, self.config.kind, columns)
        if self.columns and not columns:
            with contextlib.suppress(InputError):
                next((as_trained := open_corpus(corpus, self.config.kind, self.columns)).read(), None)
                opened = as_trained
        if prefix:
            opened = opened.with_prefix(prefix)
        dataset = evaluation_dataset(opened, self.config, self.tokenizer)
        rows = max(1, min(len(dataset), SCORING_TOKENS // dataset.packing.width)) * sharding.row_shards(self.mesh)
        with self._computing():
            found = score.likelihood(self._variables, dataset, rows, self.mesh)
        scores: dict[str, float | str] = {"perplexity": found.perplexity}
        if self.config.kind != "encoder":  # a masked model gives the text as a whole no probability
            scores["bits_per_byte"] = found.bits_per_byte
        if self.config.kind != "encoder-decoder":
            return scores
        examples = list(opened.read())
        outputs = self.translate([e.texts[0] for e in examples], beams, where=lambda index: examples[index].where)
        return score.translation_scores(outputs, [e.texts[1] for e in examples]) | scores


def load(name: str | os.PathLike, dtype: str = "auto", mesh: Mapping[str, int] | None = None) -> Model:
    """Opens a run folder, an exported folder, a Hugging Face folder or `hf:NAME`.

    `dtype` is that of the matrix products: "float32", "bfloat16", or "auto" for bfloat16 on accelerators only. The
    model works on one device, or on all of them if `mesh` gives sizes for training's axes, as in `{"tensor": 4}`.
    """
    devices = None if mesh is None else _mesh_from(mesh)
    saved = load_model(name)
    config = dataclasses.replace(saved.config, dtype=dtype)  # type: ignore[arg-type]
    return Model(dataclasses.replace(saved, config=with_verified_attention(config)), devices)


def with_verified_attention(config: ModelConfig) -> ModelConfig:
    """As in training, a kernel is trusted only after it has matched the XLA path on this chip."""
    choice = dataclasses.replace(config, attention_dropout=0.0).verified_attention(TRIAL_LENGTH)
    return config if choice.name == "pallas" else dataclasses.replace(config, attention="xla")


def _mesh_from(sizes: Mapping[str, int]) -> Mesh:
    if unknown := sorted(set(sizes) - set(sharding.AXES)):
        raise InputError(f"a mesh has no axis {unknown[0]!r}: its axes are {', '.join(sharding.AXES)}")
    try:
        axes = MeshConfig(**sizes)
    except ValueError as error:
        raise InputError(f"mesh.{error}") from None
    return sharding.make_mesh(**dataclasses.asdict(axes))
