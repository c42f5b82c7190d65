"""`Model`: a trained model at work on text."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import Float, PyTree

from transformer_jax.data.corpus import Corpus
from transformer_jax.data.line_by_line import line_by_line
from transformer_jax.decoding.sampling import Sampling
from transformer_jax.engine import Request
from transformer_jax.errors import InputError
from transformer_jax.evaluation.references import Text, listed
from transformer_jax.inference import (
    chat,
    corpora,
    encoder,
    evaluate,
    generate,
    inspect,
    masks,
    score,
    stop_strings,
    translate,
    warm_up,
    whole_texts,
)
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.checks import (
    SomeTask,
    check_is_list,
    checked_path,
    checked_text,
    checked_texts,
    in_direction,
    required,
)
from transformer_jax.inference.continuation import Ending
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.edits import AsLoaded
from transformer_jax.inference.n_best import n_best_lists
from transformer_jax.inference.outputs import text_of
from transformer_jax.inference.prompts import TextOrIds, checked_prompt, checked_prompts, warn_of_special_tokens
from transformer_jax.inference.score import Score
from transformer_jax.inference.search import Search
from transformer_jax.inference.search_options import SearchOptions, chosen
from transformer_jax.kernels.tuning import Tuner
from transformer_jax.models import ModuleFactory, build_with
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.model_files import refuse_model_file
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import LanguageModel, MaskedLanguageModel, Task, Translation, task_for
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.texts import Where, line_number
from transformer_jax.tasks.tokenizing import example_blocks
from transformer_jax.weights import lazy


class Model:
    """A trained model with its tokenizer. `module.apply({"params": params}, ...)` runs it as a plain Flax module.

    To change a weight, put a new array in `params`. From the first call on, those that are there are read-only.

    Args:
        saved: The config, the weights and the tokenizer.
        mesh: One from `make_mesh`. By default the model works on one device.
        tune: Whether an accelerator's kernels are checked and timed for each new shape.
        module: What makes the Linen module from the `ModelConfig`, if it is not one of ours.
        int8: Whether the devices hold the matrices in int8. They get them at once. `params` stay as they were saved.
    """

    def __init__(
        self,
        saved: SavedModel,
        mesh: Mesh | None = None,
        tune: bool = True,
        module: ModuleFactory | None = None,
        int8: bool = False,
    ) -> None:
        self.config = saved.config
        self._params = saved.params
        self._has_unread_params = any(isinstance(x, lazy.LazyArray) for x in jax.tree.leaves(saved.params))
        self.tokenizer = saved.tokenizer
        self.decode = saved.decode
        self.columns = saved.columns
        self.prefixes = saved.prefixes
        self.mesh = mesh or make_mesh(devices=jax.local_devices()[:1])
        self.capacity: Capacity | None = None  # once it is warmed up
        self._places = [saved.place, saved.adapter.base.place] if saved.adapter else [saved.place]
        self._factory = module
        self._module: nn.Module | None = None
        self._module_config = saved.config
        self._as_loaded = AsLoaded(saved.config, saved.params)
        self._tuner = Tuner(gradients=False, tune=tune, all_hosts=self.mesh.is_multi_process)
        self._on_device: DeviceModel | None = None
        self._has_warned_of_special_tokens = False
        self._is_int8 = int8
        if int8:
            with self.computing():  # while the files are still as they were opened
                pass

    @property
    def params(self) -> PyTree:
        """The weights. Any that are still only in their files are first read into this host's memory."""
        if self._has_unread_params:
            self.params = lazy.in_memory(self._params)
            self._as_loaded.now_in_memory(self._params)
        return self._params

    @params.setter
    def params(self, params: PyTree) -> None:
        self._params = params
        self._has_unread_params = False

    @property
    def module(self) -> nn.Module:
        """The Linen module that computes everything that this model gives."""
        if self._module is None or self._module_config != self.config:
            self._module = build_with(self._factory, self.config)
            self._module_config = self.config
        return self._module

    def require(self, task_type: type[SomeTask], action: str) -> SomeTask:
        """The model's task. It is an error if that is not of the type that `action` needs."""
        return required(self._task, task_type, action)

    def refuse_own_file(self, path: str | os.PathLike) -> None:
        """Raises InputError for an output path that is a file of this model, of its run or of its base."""
        for place in self._places:
            refuse_model_file(path, place, self.tokenizer.files())

    def warm_up(
        self,
        rows: int | None = None,
        context: int | None = None,
        beams: int | None = None,
        **options: Unpack[SearchOptions],
    ) -> None:
        """Compiles a fixed few shapes now, and keeps to them from here on, so that no later call compiles.

        That holds for `translate` with these `beams` and `options`, `generate`, `chat`, their streams, `embed` and
        `classify`. Up to `rows` texts are decoded at once, by default 16. A text may have `context` tokens, by default
        2,048 or the model's limit. A call with a longer one works as it did before.
        """
        if beams is not None or chosen(options):
            self.require(Translation, "an option of the search, such as the number of beams,")
        search = Search.of(self.decode, beams, options)
        capacity = Capacity.of(self.config.max_length, rows, context)
        with self.computing() as model:
            warm_up.warm_up(model, self.config, self._task, search, capacity)
        self.capacity = capacity

    def translate(
        self,
        lines: Iterable[str],
        beams: int | None = None,
        prefix: str = "",
        *,
        source_language: str = "",
        target_language: str = "",
        n_best: int | None = None,
        details: bool = False,
        where: Where = line_number,
        warn: bool = True,
        **options: Unpack[SearchOptions],
    ) -> list[Any]:
        """One translation for each line, in order. `prefix` goes before every source, as T5 needs.

        A model that always had one prefix in training gets it by default, and one that had one of several needs one.
        A multilingual model takes a `source_language` and a `target_language`, which default to its own.
        `beams` and the `options`, which `SearchOptions` lists, default to `self.decode`.
        Each translation is a string, or with `details` an `Output` that has its `text` and its `finish_reason`.
        With `n_best`, a line gets an `NBest`, which has up to that many `translations` and their `scores`.
        """
        task = in_direction(self.require(Translation, "translating"), source_language, target_language)
        search = Search.of(self.decode, beams, options, 1 if n_best is None else n_best)
        if n_best and details:
            raise InputError("details are those of a single translation, so they do not go with n_best")
        check_is_list(lines)
        lines = list(lines)
        reader = task.reader(self._prefixes_with(prefix), self.decode.split_sentences, search.split_sentences)
        with self.computing() as model:
            decoder = functools.partial(search.run, model, task, capacity=self.capacity)
            searched = translate.search_lines(decoder, task, lines, reader, where, warn, search.skip_bad_lines)
            if warn:
                translated = [line if sentences else "" for line, sentences in zip(lines, searched, strict=True)]
                translate.warn_unknown(task, translated, reader, where)
            if n_best:
                return n_best_lists(model, task, reader, lines, searched, n_best)
        outputs = translate.outputs_of(task, searched)
        return outputs if details else list(map(text_of, outputs))

    def generate(
        self,
        prompts: Iterable[TextOrIds],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        stop: stop_strings.Stop = None,
        special_tokens: bool | None = None,
        details: bool = False,
        where: Where = line_number,
        repeats: collections.Counter[int] | None = None,
    ) -> list[Any]:
        """The continuation of each prompt, without the prompt. A prompt is a text or a list of token ids.

        Temperature 0 is greedy. What is None is as an imported model's own settings say, or else temperature 1 with no
        top-k or top-p. It stops at an end token, before a `stop` string, or after `max_tokens`: by default 128, or as
        many as the model has room for. A special token in a text stays text, unless `special_tokens` is True. Calls
        that share one Counter as `repeats` draw as if their prompts were one list. Each continuation is a string, or
        with `details` an `Output` that has its `text` and its `finish_reason`.
        """
        prompts = checked_prompts(prompts, where)
        sampling = Sampling(temperature, top_k, top_p)
        ending = Ending(self.tokenizer.end_ids, stop_strings.checked(stop))
        requests = self._requests(prompts, max_tokens, sampling, seed, special_tokens, where, repeats)
        with self.computing() as model:
            outputs = generate.generate(model, self.tokenizer, requests, ending, self.capacity)
        return outputs if details else list(map(text_of, outputs))

    def stream(
        self,
        prompt: TextOrIds,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        stop: stop_strings.Stop = None,
        special_tokens: bool | None = None,
        details: bool = False,
    ) -> Iterator[Any]:
        """`generate` for one prompt, in parts as they come. With `details`, only the last has a `finish_reason`."""
        prompts = [checked_prompt(prompt, "the prompt")]
        sampling = Sampling(temperature, top_k, top_p)
        ending = Ending(self.tokenizer.end_ids, stop_strings.checked(stop))
        [request] = self._requests(prompts, max_tokens, sampling, seed, special_tokens, lambda _: "the prompt")
        yield from self._stream(request, ending, details)

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        stop: stop_strings.Stop = None,
        details: bool = False,
    ) -> Any:
        """The assistant's reply to messages such as `[{"role": "user", "content": "Hello"}]`, by the chat template.

        The options are those of `generate`, and `max_tokens` is 512 by default. The model keeps the KV cache of its
        latest conversation, so the next turn reads only what is new.
        """
        task = self.require(LanguageModel, "chatting")
        request, ending = chat.request_for(task, messages, max_tokens, Sampling(temperature, top_k, top_p), seed, stop)
        with self.computing() as model:
            [output] = generate.generate(model, self.tokenizer, [request], ending, self.capacity)
        return output if details else text_of(output)

    def stream_chat(
        self,
        messages: Sequence[dict[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        stop: stop_strings.Stop = None,
        details: bool = False,
    ) -> Iterator[Any]:
        """`chat`, in parts as they come. Bad input is refused by the call, and nothing is computed until it is read."""
        task = self.require(LanguageModel, "chatting")
        request, ending = chat.request_for(task, messages, max_tokens, Sampling(temperature, top_k, top_p), seed, stop)
        return self._stream(request, ending, details)

    def hidden_states(self, texts: Iterable[str]) -> list[Float[np.ndarray, "tokens width"]]:
        """An encoder's last layer for each text, `[tokens, width]`, with its start and end tokens."""
        self._require_encoder("giving hidden states")
        texts = checked_texts(texts, line_number)
        with self.computing() as model:
            return encoder.hidden_states(model, self._task, texts, line_number)

    def embed(self, texts: Iterable[str]) -> Float[np.ndarray, "texts width"]:
        """An encoder's vector for each text, pooled and normalised as its sentence-transformers files say.

        Without such files it is the mean of the hidden states. A text that is too long is cut, with a warning.
        """
        self._require_encoder("embedding")
        texts = checked_texts(texts, line_number)
        with self.computing() as model:
            return whole_texts.embed(model, self.config, self.tokenizer, texts, line_number, self.capacity)

    def classify(self, texts: Iterable[str | Sequence[str]]) -> list[dict[str, float]]:
        """`{label: probability}` for each text, or pair of texts. One that is too long is cut, with a warning."""
        whole_texts.require_classifier(self.config)
        examples = whole_texts.checked_examples(texts, line_number)
        with self.computing() as model:
            return whole_texts.classify(model, self.config, self.tokenizer, examples, line_number, self.capacity)

    def fill_masks(self, texts: Iterable[str], candidates: int | Sequence[str] | None = None) -> list[Any]:
        """Each text with every `[MASK]` replaced by its likeliest token, and all else as it was.

        With `candidates`, a number of tokens or a list of words, each text gets a list for each of its masks instead.
        That holds those candidates, from the likeliest on, each with its `text`, `probability` and `token`.
        """
        if not self.config.predicts_tokens:
            raise InputError(f"filling masks needs a head that predicts tokens, not model.head={self.config.head}")
        task = self.require(MaskedLanguageModel, "filling masks")
        texts = checked_texts(texts, line_number)
        with self.computing() as model:
            if candidates is None:
                return masks.fill(model, task, texts, line_number)
            return masks.candidates(model, task, texts, candidates, line_number)

    def attention(
        self, text: str, *, source_language: str = "", target_language: str = ""
    ) -> dict[str, inspect.AttentionMap]:
        """The model's "encoder", "decoder" and "cross" attention, as far as it has them.

        Each has `weights [layers, heads, queries, keys]` and the tokens `queries` and `keys`. A translator attends
        while it translates `text`, unsplit.
        """
        task = in_direction(self._task, source_language, target_language)
        prompt = inspect.framed(task, text, self._prefixes_with(""))
        with self.computing() as model:
            return inspect.attention(model, task, Search(self.decode), prompt)

    def evaluate(
        self,
        corpus: str | os.PathLike,
        prefix: str = "",
        columns: str = "",
        beams: int | None = None,
        *,
        source_language: str = "",
        target_language: str = "",
        bleu_tokenizer: str = "auto",
        references: Iterable[Text] = (),
        output: str | os.PathLike | None = None,
        label: str = "",
        header: bool | None = None,
        encoding: str = "utf-8",
        **options: Unpack[SearchOptions],
    ) -> dict[str, float | str]:
        """`perplexity` and `bits_per_byte` on a CORPUS, and for a translator `bleu`, `chrf` and their signatures.

        A classifier has `loss`, `accuracy` and `f1` instead.
        `columns`, `label`, `header` and `encoding` are training's `data` settings. Columns default to the model's own.
        `bleu_tokenizer` is one of sacreBLEU's, and "auto" follows the references' script. `references` are
        further ones, each a file or a list of lines. The file `output` keeps the translations.
        """
        search = Search.of(self.decode, beams, options)
        if prefix or beams is not None or chosen(options) or bleu_tokenizer != "auto":
            self.require(Translation, "a prefix, an option of the search or a BLEU tokenizer")
        references = listed(references, "references")
        output = None if output is None else checked_path(output, "the output")
        if references or output is not None:
            self.require(Translation, "a further reference or an output file")
        if output is not None:
            self.refuse_own_file(output)
        prefixes = self._prefixes_with(prefix)
        task = in_direction(self._task, source_language, target_language)
        trained_on = self._trained_columns(prefixes)
        opened = corpora.opened(task, corpus, trained_on, columns, header, encoding, label, search.skip_bad_lines)
        with evaluate.open_hypotheses(output, opened, references) as write, self.computing() as model:
            if not isinstance(task, Translation):
                return evaluate.likelihood_scores(model, task_for(self.config, self.tokenizer, corpus=opened), opened)
            reader = task.reader(prefixes, self.decode.split_sentences, search.split_sentences)
            return evaluate.translation_scores(model, task, opened, reader, search, bleu_tokenizer, references, write)

    def score(
        self,
        contexts: Iterable[str],
        continuations: Iterable[str],
        prefix: str = "",
        *,
        source_language: str = "",
        target_language: str = "",
        split_sentences: bool | None = None,
        skip_bad_lines: bool = False,
    ) -> list[Score]:
        """How likely each continuation is after its context: its `log_prob`, its `tokens`, and whether it `is_greedy`.

        A language model scores as lm-evaluation-harness's `loglikelihood` does, and adds no end token. A translator
        takes sources and their translations, with their end tokens. The options are those of `translate`, and a line
        that it splits is scored sentence by sentence, if its translation has as many. A skipped line scores NaN.
        """
        task = score.checked_task(self._task, prefix, split_sentences, skip_bad_lines)
        task = in_direction(task, source_language, target_language)
        pairs = score.corpus_of_pairs(task, contexts, continuations)
        return list(self._scores(task, pairs, prefix, split_sentences, skip_bad_lines))

    def score_corpus(
        self,
        corpus: str | os.PathLike,
        prefix: str = "",
        columns: str = "",
        *,
        source_language: str = "",
        target_language: str = "",
        header: bool | None = None,
        encoding: str = "utf-8",
        split_sentences: bool | None = None,
        skip_bad_lines: bool = False,
    ) -> Iterator[Score]:
        """`score` for each example of a CORPUS, in order and as they come. The options are those of `evaluate`.

        A single text, such as a line of plain text, continues an empty context. A conversation is scored on the
        assistant's turns.
        """
        task = score.checked_task(self._task, prefix, split_sentences, skip_bad_lines)
        task = in_direction(task, source_language, target_language)
        trained_on = self._trained_columns(self._prefixes_with(prefix))
        opened = corpora.opened(task, corpus, trained_on, columns, header, encoding, keeps_broken_rows=skip_bad_lines)
        if not task.translates:
            task = task_for(self.config, self.tokenizer, corpus=opened)
        return self._scores(task, line_by_line(opened), prefix, split_sentences, skip_bad_lines)

    def _scores(self, task: Task, corpus: Corpus, prefix: str, split: bool | None, skips: bool) -> Iterator[Score]:
        """Works a block at a time, so that memory does not grow with the corpus."""
        for examples in example_blocks(corpus.read()):
            with self.computing() as model:
                if isinstance(task, Translation):
                    reader = task.reader(self._prefixes_with(prefix), self.decode.split_sentences, split)
                    scores = score.score_translations(model, task, reader, examples, skips, name=corpus.name)
                else:
                    scores = score.score(model, task, task.scorable(examples, corpus.name))
            yield from scores

    def _prefixes_with(self, prefix: str) -> Prefixes:
        return Prefixes(checked_text(prefix, "the prefix"), self.prefixes)

    def _trained_columns(self, prefixes: Prefixes) -> Sequence[str]:
        """The columns of each corpus that the model was trained on under this prefix."""
        return self.prefixes.get(prefixes.usual, [] if prefixes.must_be_chosen else [self.columns])

    def _require_encoder(self, action: str) -> None:
        if self.config.head != "classifier":  # which only an encoder has
            self.require(MaskedLanguageModel, action)

    def _requests(
        self,
        prompts: list[TextOrIds],
        max_tokens: int | None,
        sampling: Sampling,
        seed: int,
        special_tokens: bool | None,
        where: Where,
        repeats: collections.Counter[int] | None = None,
    ) -> list[Request]:
        task = self.require(LanguageModel, "generating")
        repeats = collections.Counter() if repeats is None else repeats
        requests = generate.requests_for(
            task, prompts, max_tokens, sampling, seed, where, repeats, bool(special_tokens)
        )
        task.warn_unknown([prompt if isinstance(prompt, str) else "" for prompt in prompts], where)
        if special_tokens is None and not self._has_warned_of_special_tokens:
            self._has_warned_of_special_tokens = warn_of_special_tokens(self.tokenizer, prompts, where)
        return requests

    def _stream(self, request: Request, ending: Ending, details: bool) -> Iterator[Any]:
        with self.computing() as model:
            outputs = generate.stream(model, self.tokenizer, request, ending, self.capacity)
        with contextlib.closing(outputs):
            while True:
                with self._tuner.in_force():  # left before each yield, so that the caller's own code stays out of it
                    output = next(outputs, None)
                if output is None:
                    return
                yield output if details else text_of(output)

    @property
    def _task(self) -> Task:
        return task_for(self.config, self.tokenizer)

    @contextlib.contextmanager
    def computing(self) -> Iterator[DeviceModel]:
        """Gives the model on its devices, with its mesh in force and the tuner that picks its kernels.

        It is for the package's own use, as by the server.
        """
        with jax.set_mesh(self.mesh), self._tuner.in_force():
            if not (self._on_device and self._on_device.is_copy_of(self.module, self._params, self.mesh)):
                self._on_device = None  # so that the device never holds two
                self._as_loaded.check_edits(self.config, self._params, self._factory)
                self._on_device = DeviceModel(self.module, self._params, self.config, self.mesh, self._is_int8)
            yield self._on_device
