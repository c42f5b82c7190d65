"""A translator's routes: LibreTranslate's /translate and /languages."""

import asyncio
import dataclasses
import itertools
import logging
import re
import reprlib
from collections.abc import Sequence

from transformer_jax.engine import Engine, Request
from transformer_jax.errors import InputError
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.model import Model
from transformer_jax.inference.search import Search
from transformer_jax.inference.translate import Sources, outputs_of
from transformer_jax.inference.warm_up import sample_prompt
from transformer_jax.server import fields
from transformer_jax.server.dispatcher import Call
from transformer_jax.server.endpoint import Handler, Json
from transformer_jax.server.errors import ApiError
from transformer_jax.server.service import Service
from transformer_jax.tasks import Translation
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.direction import NAMED_LANGUAGES

log = logging.getLogger(__name__)

ANY_SOURCE = "auto"
LONGEST_LINE = 100_000  # characters. A line is split whole, before its sentences can be counted.
TARGET_TAG = re.compile(r"<2([\w-]+)>")  # the prefix by which a model of several directions was told its target


@dataclasses.dataclass(frozen=True)
class TranslationOptions:
    """What the server's owner has chosen for all translations."""

    search: Search
    prefix: str = ""
    source_language: str = ""  # this and the next: the only one that is served
    target_language: str = ""


class Translations(Service):
    """Translates each line of a text as `Model.translate` does."""

    def __init__(self, model: Model, name: str, capacity: Capacity, options: TranslationOptions) -> None:
        super().__init__(model, name, capacity)
        self._task = self.within_context(model.require(Translation, "translating"))
        self._search = options.search
        self._prefixes = Prefixes(options.prefix, model.prefixes)
        self._languages = languages = model.tokenizer.languages
        tags = [] if options.prefix else [TARGET_TAG.fullmatch(prefix.strip()) for prefix in model.prefixes]
        self._tags = {tag[1]: tag[0] for tag in tags if tag}

        # Either list is empty if there is no telling which languages the model has.
        self._reads_source_language = bool(languages and languages.source_place)
        tagged = self._tags if len(self._tags) == len(model.prefixes) else {}  # or else some direction has no tag
        known = list(languages.ids if languages else tagged)
        self._sources = _served(options.source_language, known if self._reads_source_language else [], "source")
        self._targets = _served(options.target_language, known, "target")
        if not self._targets:
            log.warning(
                "This model does not say which languages it translates, so a request may name any. "
                "With --source-language and --target-language, others are refused."
            )

    @property
    def routes(self) -> dict[str, Handler]:
        return {"/translate": self.translate, "/languages": self.languages}

    def new_engine(self) -> Engine:
        with self.model.computing() as on_device:
            return self._search.fixed_engine(on_device, *sample_prompt(self._task), self.capacity)

    async def languages(self, _: Json, call: Call) -> list[Json]:
        """A model has no names for its languages but their codes."""
        sources = self._sources or self._targets
        return [
            {"code": code, "name": code, "targets": self._targets if code in sources else []}
            for code in dict.fromkeys([*sources, *self._targets])
        ]

    async def translate(self, body: Json, call: Call) -> Json:
        asked = fields.Translate.of(body)
        task = self._task_for(asked.source, asked.target)
        lines_by_text = [text.split("\n") for text in asked.q]
        call.reserve(sum(map(len, lines_by_text)))
        sources, requests = await asyncio.to_thread(self._requests, task, asked.target, lines_by_text, call.most_texts)
        updates = await call.results(requests)

        lines = (output.text for output in outputs_of(task, sources.by_line(updates)))
        texts = ["\n".join(itertools.islice(lines, len(own))) for own in lines_by_text]
        return {"translatedText": texts[0] if isinstance(body["q"], str) else texts}

    def _task_for(self, source: str, target: str) -> Translation:
        if source != ANY_SOURCE:
            _check_served(source, self._sources, "source")
        elif self._reads_source_language:
            if len(self._sources) > 1:
                raise ApiError(400, "this server does not detect languages: name the source's, as /languages does")
            [source] = self._sources
        _check_served(target, self._targets, "target")
        if not self._languages:
            return self._task
        return self._task.in_direction(source if self._reads_source_language else "", target)

    def _requests(
        self, task: Translation, target: str, lines_by_text: Sequence[Sequence[str]], most: int
    ) -> tuple[Sources, list[Request]]:
        search = self._search
        prefixes = Prefixes(self._tags[target], self.model.prefixes) if target in self._tags else self._prefixes
        reader = task.reader(prefixes, self.model.decode.split_sentences, search.split_sentences)
        lines = list(itertools.chain.from_iterable(lines_by_text))
        where = _line_names(lines_by_text)
        for index, line in enumerate(lines):
            if len(line) > LONGEST_LINE:
                raise InputError(f"{where(index)}: {len(line):,} characters, but a line may have {LONGEST_LINE:,}")
        sources = Sources(task, lines, reader, where, search.skip_bad_lines, most)
        return sources, search.fixed_requests(task, sources.prompts, sources.continues_line)


def _line_names(lines_by_text: Sequence[Sequence[str]]) -> Where:
    places = [(text, line) for text, lines in enumerate(lines_by_text, 1) for line in range(1, len(lines) + 1)]
    return lambda index: "text {}, line {}".format(*places[index])


def _served(chosen: str, known: list[str], side: str) -> list[str]:
    if not chosen:
        return known
    _check_served(chosen, known, side)
    return [chosen]


def _check_served(code: str, served: Sequence[str], side: str) -> None:
    if served and code not in served:
        examples = ", ".join(served[:NAMED_LANGUAGES]) + (" and others" if len(served) > NAMED_LANGUAGES else "")
        raise InputError(f"{reprlib.repr(code)} is not supported as the {side} language: there is {examples}")
