"""What a translator reads for a line: all of it or each sentence, after a prefix that names the task or language."""

import dataclasses
import functools

import regex

from transformer_jax.data.example import Example, Examples
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.sentences import split_sentences
from transformer_jax.tokenizers.base import Tokenizer, pattern_of
from transformer_jax.tokenizers.placeholders import is_span

# A prefix may be written in the line. Only what no ordinary text starts with counts: "Note:", "error:" or "[sic]" would
# come back before each sentence.
_CODE = r"(?:[a-z]{2}(?:[_-][A-Za-z]{2,4})?|[a-z]{3}[_-](?:[A-Z][a-z]{3}|[A-Z]{2}))"  # de, pt-BR, deu_Latn
_TAG = "|".join(
    [
        r">>[\w-]+<<",  # Marian
        r"<2[\w-]+>",  # MADLAD-400
        rf"__(?:{_CODE}|[a-z]{{3}})__",  # M2M-100
        rf"\[(?!ok\]){_CODE}\]",
        r"(?:[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})(?=\s+\P{Ll})",  # NLLB and mBART
    ]
)
_NAME = r"\p{Lu}[\w-]*(?: \(?\p{Lu}[\w-]*\)?){0,2}"  # Brazilian Portuguese, Chinese (Simplified)
_TRANSLATE = "|".join(
    [
        r"translate (?:[\w()-]+ ){0,4}(?:in)?to(?: [\w()-]+){1,3}:",
        rf"Translate (?:from )?(?:{_NAME} )?(?:in)?to {_NAME}:",
        r"translate [a-z]{2,3}[-_>2 ]+[a-z]{2,3}:",
    ]
)
_OTHER_TASK = r"(?:summari[sz]e|(?:fix |correct )?grammar|gec|paraphrase|rephrase|rewrite|simplify|normali[sz]e):"
_WRITTEN_PREFIX = regex.compile(rf"(?:(?:{_TAG}|{_TRANSLATE}|{_OTHER_TASK})\s*)+")

_TRANSLATES = regex.compile(rf"\s*(?:{_TAG}|(?i:translate))")
_SUMMARISES = regex.compile(r"(?i)\b(?:summar|tl;?dr)")


def split_prefix(tokenizer: Tokenizer, source: str) -> tuple[str, str]:
    """The tags and task names that a source starts with, and the rest of it."""
    prefix = _prefix_pattern(tuple(tokenizer.symbols)).match(source)
    return source[: prefix.end()], source[prefix.end() :]


@functools.cache
def _prefix_pattern(symbols: tuple[str, ...]) -> regex.Pattern:
    tags = pattern_of(symbol for symbol in symbols if not is_span(symbol))
    return regex.compile(rf"(?:{_WRITTEN_PREFIX.pattern}|(?:{tags.pattern})(?:\s+|(?<=[>\]_])))*")


@dataclasses.dataclass(frozen=True)
class SourceReader:
    """A source reader turns a user's line into the sources that are translated."""

    tokenizer: Tokenizer
    prefixes: Prefixes  # one goes before every source, and before any other that is written in the line
    model_splits: bool | None  # the model's `decode.split_sentences`
    split: bool | None  # whether the caller asked for sentence splitting, if it said

    def read(self, line: str) -> list[str]:
        """The line's sources, each with the prefix. A blank line has none."""
        line = self.tokenizer.clean_source(line).strip()
        if not line:
            return []
        prefix, line = self.prefixes.split(line)
        if (written := _WRITTEN_PREFIX.match(line)) and written.end() < len(line):
            prefix += written[0]
            line = line[written.end() :]
        texts = split_sentences(line) if self._splits_under(prefix) else [line]
        return [self.tokenizer.clean_source(prefix + text) for text in texts if text]

    def check(self, line: str, where: str) -> None:
        """Refuses a line that lacks a prefix which the model needs."""
        if self.prefixes.must_be_chosen:
            self.prefixes.check(self.tokenizer.clean_source(line), where)

    def whole_sources(self, pairs: Examples) -> Examples:
        """The pairs, each with its prefix before its source, which is not split."""
        for pair in pairs:
            source, target = pair.texts
            self.check(source, pair.where)
            yield pair._replace(texts=(self.prefixes.before(source), target))

    def sentence_pairs(self, pair: Example) -> list[Example]:
        """A pair for each source that is `read` in the line, if the target has as many sentences. Or else the whole."""
        whole = list(self.whole_sources(iter([pair])))
        sources = self.read(pair.texts[0])
        if len(sources) < 2 or len(targets := split_sentences(pair.texts[1])) != len(sources):
            return whole
        return [pair._replace(texts=texts) for texts in zip(sources, targets, strict=True)]

    def _splits_under(self, prefix: str) -> bool:
        if self.split is not None:
            return self.split
        if _SUMMARISES.search(prefix):
            return False
        if self.model_splits is None:  # T5 translates single sentences, but its other tasks take whole texts
            return bool(_TRANSLATES.match(prefix))
        return self.model_splits
