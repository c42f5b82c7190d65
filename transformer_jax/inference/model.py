"""`tj.load`, and what it returns."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import Float

from transformer_jax.config.schema import DecodeConfig, MeshConfig
from transformer_jax.data.corpus import Corpus, open_corpus
from transformer_jax.data.dataset import evaluation_dataset
from transformer_jax.decoding.sampling import Sampling
from transformer_jax.errors import InputError
from transformer_jax.inference import encoder, generate, inspect, score, search, translate
from transformer_jax.inference.checks import checked_path, checked_text, checked_texts, require_finite
from transformer_jax.inference.shapes import Where, line_number
from transformer_jax.inference.weights import DeviceWeights
from transformer_jax.kernels.tuning import Tuner
from transformer_jax.models import ModelConfig, build
from transformer_jax.parallel import sharding
from transformer_jax.parallel.mesh import AXES, make_mesh
from transformer_jax.storage.model_io import load_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import Task, task_for
from transformer_jax.tasks.bleu import Scorer
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tokenizers import unknown

SCORING_TOKENS = 2048  # in a batch


class Model:
    """A trained model with its tokenizer. `module.apply({"params": params}, ...)` runs it as a plain Flax module.

    To change a weight, put a new array in `params`. From the first call on, those that are there are read-only.
    """

    def __init__(
        self,
        saved: SavedModel,
        mesh: Mesh | None = None,
        tune: bool = True,
        module: Callable[[ModelConfig], nn.Module] | None = None,
    ) -> None:
        self._build = module or build
        self.config = saved.config
        self.params = saved.params
        self.tokenizer = saved.tokenizer
        self.decode = saved.decode
        self.columns = saved.columns
        self.mesh = mesh or make_mesh(devices=jax.local_devices()[:1])
        self._tuner = Tuner(gradients=False, tune=tune, all_hosts=self.mesh.is_multi_process)
        self._copy: DeviceWeights | None = None

    @property
    def module(self) -> nn.Module:
        return self._build(self.config)

    @property
    def _task(self) -> Task:
        return task_for(self.config, self.tokenizer)

    @property
    def _weights(self) -> DeviceWeights:
        if not (self._copy and self._copy.is_copy_of(self.params, self.config, self.mesh)):
            self._copy = None  # so that the device never holds two
            self._copy = DeviceWeights(self.params, self.config, self.mesh)
        return self._copy

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """What is in force whenever the model computes: its mesh, and the tuner that picks its kernels."""
        with jax.set_mesh(self.mesh), self._tuner.in_force():
            yield

    def require(self, kind: str, action: str) -> None:
        """Raises unless the model is of the `kind` that `action` needs."""
        if self.config.kind != kind:
            raise InputError(f"{action} needs a model of the kind {kind}, and this one's is {self.config.kind}")

    def translate(
        self,
        lines: Iterable[str],
        beams: int | None = None,
        prefix: str = "",
        *,
        split_sentences: bool | None = None,
        where: Where = line_number,
        warn: bool = True,
    ) -> list[str]:
        """One translation for each line, in order. `prefix` goes before every source, as T5 needs.

        `split_sentences` makes each sentence of a line a source of its own. It and `beams` default to `self.decode`.
        """
        self.require("encoder-decoder", "translating")
        decode = self._decode_with(beams=beams, split_sentences=split_sentences)
        lines = checked_texts(lines, where)
        prefix = checked_text(prefix, "the prefix")
        translations = self._translate(lines, self._reader(prefix, split_sentences), decode, where, warn)
        if warn:
            self._name_unknown(lines, prefix, where)
        return translations

    def _name_unknown(self, lines: list[str], prefix: str, where: Where) -> None:
        unknown.warn(self.tokenizer, [self.tokenizer.clean_source(line and prefix + line) for line in lines], where)

    def _reader(self, prefix: str, split_sentences: bool | None) -> SourceReader:
        return SourceReader(self.tokenizer, prefix, self.decode.split_sentences, split_sentences)

    def _translate(
        self, lines: list[str], reader: SourceReader, decode: DecodeConfig, where: Where, warn: bool
    ) -> list[str]:
        with self._computing():
            variables = self._weights.decoding_variables
            return translate.translate(self.config, variables, self.tokenizer, decode, lines, reader, where, warn)

    def _decode_with(self, **settings: Any) -> DecodeConfig:
        try:
            return dataclasses.replace(self.decode, **{key: x for key, x in settings.items() if x is not None})
        except ValueError as error:
            raise InputError(str(error)) from None

    def generate(
        self,
        prompts: Iterable[str],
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
        prompts = checked_texts(prompts, where)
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
        prompt = checked_text(prompt, "the prompt")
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
            found = generate.generate(self.config, self._weights.decoding_variables, self.tokenizer, *arguments)
        while True:
            with self._computing():  # left before each yield, so that the caller's own code stays off it
                item = next(found, None)
            if item is None:
                return
            yield item

    def hidden_states(self, texts: Iterable[str]) -> list[Float[np.ndarray, "tokens width"]]:
        """An encoder's last layer for each text, `[tokens, width]`, with its start and end tokens."""
        self.require("encoder", "giving hidden states")
        texts = checked_texts(texts, line_number)
        with self._computing():
            return encoder.hidden_states(self._task, self.module, self._weights.variables, texts, line_number)

    def fill_masks(self, texts: Iterable[str]) -> list[str]:
        """Each text with every `[MASK]` replaced by its likeliest token, and all else as it was."""
        self.require("encoder", "filling masks")
        texts = checked_texts(texts, line_number)
        with self._computing():
            return encoder.fill_masks(self._task, self.module, self._weights.variables, texts, line_number)

    def attention(self, text: str) -> dict[str, inspect.AttentionMap]:
        """The model's "encoder", "decoder" and "cross" attention, as far as it has them.

        Each has `weights [layers, heads, queries, keys]` and the tokens `queries` and `keys`. A translator attends
        while it translates `text`, in one piece.
        """
        task = self._task
        texts = [checked_text(text, "the text")]

        def where(_: int) -> str:
            return "the text"

        [prompt] = task.prompts([task.clean(texts[0]).strip()] if task.translates else texts, where)
        task.warn_unknown(texts, where)
        output = None
        with self._computing():
            if task.translates:
                variables = self._weights.decoding_variables
                output = search.translate_ids(self.config, variables, self.tokenizer, self.decode, {0: prompt.tokens})[
                    0
                ]
            return inspect.attention_maps(task, self.module, self._weights.variables, prompt, output)

    def evaluate(
        self,
        corpus: str | os.PathLike,
        prefix: str = "",
        columns: str = "",
        beams: int | None = None,
        *,
        split_sentences: bool | None = None,
        bleu_tokenizer: str = "auto",
        header: bool | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, float | str]:
        """`perplexity` and `bits_per_byte` on a CORPUS, and for a translator `bleu`, `chrf` and their signatures.

        `columns`, `header` and `encoding` are training's `data` settings. The columns default to the model's own.
        `bleu_tokenizer` is one of sacreBLEU's, and "auto" follows the references' script.
        """
        if prefix or beams is not None or split_sentences is not None or bleu_tokenizer != "auto":
            self.require("encoder-decoder", "a prefix, a beam, sentence splitting or a BLEU tokenizer")
        prefix = checked_text(prefix, "the prefix")
        decode = self._decode_with(beams=beams, split_sentences=split_sentences)
        corpus = checked_path(corpus, 'the corpus, such as "a.tsv" or "a.en,a.de"')
        columns = checked_text(columns, 'columns, such as "en,de"')
        encoding = checked_text(encoding, "the encoding")
        if header not in (None, True, False):
            raise InputError(f"header must be True, False or None, not {header!r}")
        opened = open_corpus(corpus, self.config.kind, columns, header, encoding, trained_on=self.columns)
        if self.config.kind == "encoder-decoder":
            return self._translator_scores(opened, self._reader(prefix, split_sentences), decode, bleu_tokenizer)
        return self._likelihood_scores(opened)

    def _translator_scores(
        self, corpus: Corpus, reader: SourceReader, decode: DecodeConfig, bleu_tokenizer: str
    ) -> dict[str, float | str]:
        pairs = list(corpus.read())
        sources = [pair.texts[0] for pair in pairs]
        references = [pair.texts[1] for pair in pairs]
        scorer = Scorer(references, bleu_tokenizer)

        def where(index: int) -> str:
            return pairs[index].where

        scorable = score.scorable_pairs(self.config, self.tokenizer, reader, pairs)
        scores = {}
        if scorable or not pairs:  # this refuses an empty corpus, and names unknown characters
            scored = dataclasses.replace(corpus, read=scorable.__iter__)
            scores = self._likelihood_scores(scored.with_prefix(reader.prefix))
        if len(scorable) < len(pairs):
            self._name_unknown(sources, reader.prefix, where)
        translations = self._translate(sources, reader, decode, where, warn=True)
        return scorer.scores(scorer.statistics(translations, references)) | scores

    def _likelihood_scores(self, corpus: Corpus) -> dict[str, float | str]:
        dataset = evaluation_dataset(corpus, self.config, self.tokenizer)
        rows = max(1, min(len(dataset), SCORING_TOKENS // dataset.packing.width)) * sharding.row_shards(self.mesh)
        with self._computing():
            found = score.likelihood(self._weights.variables, dataset, rows, self.mesh)
        require_finite(found.perplexity)
        if self.config.kind == "encoder":  # a masked model gives the text as a whole no probability
            return {"perplexity": found.perplexity}
        return {"perplexity": found.perplexity, "bits_per_byte": found.bits_per_byte}


def load(
    name: str | os.PathLike, dtype: str = "auto", mesh: Mapping[str, int] | None = None, tune: bool = True
) -> Model:
    """Opens a run folder, an exported folder, a Hugging Face folder or `hf:NAME`.

    `dtype` is that of the matrix products: "float32", "bfloat16", or "auto" for bfloat16 on accelerators only. The
    model works on one device, or on all of them if `mesh` gives sizes for training's axes, as in `{"tensor": 4}`.
    On an accelerator, each new shape of input first has its kernels checked and timed, unless `tune` is false.
    """
    devices = None if mesh is None else _mesh_from(mesh)
    saved = load_model(checked_path(name, "the model"))
    try:
        config = dataclasses.replace(saved.config, dtype=dtype)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(str(error)) from None
    return Model(dataclasses.replace(saved, config=config), devices, tune)


def _mesh_from(sizes: Mapping[str, int]) -> Mesh:
    if not isinstance(sizes, Mapping):
        raise InputError(f'a mesh gives the size of each axis, as {{"tensor": 4}} does, and cannot be {sizes!r}')
    if wrong := [axis for axis in sizes if axis not in AXES]:
        raise InputError(f"a mesh has no axis {wrong[0]!r}: its axes are {', '.join(AXES)}")
    try:
        axes = MeshConfig(**sizes)
    except ValueError as error:
        raise InputError(f"mesh.{error}") from None
    return make_mesh(**dataclasses.asdict(axes))
