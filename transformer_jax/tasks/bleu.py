"""The scores of a translation: BLEU and chrF, by sacreBLEU, on raw text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import regex
from jaxtyping import Int

from transformer_jax.errors import InputError

# sacreBLEU's other tokenizers download a model.
TOKENIZERS = ("auto", "13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab")

# Scripts whose spaces, if they have any, do not part single words. Unicode's line-break class SA is Thai, Lao, Khmer,
# Burmese and their relatives.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Tibetan}\p{Yi}\p{Javanese}\p{Line_Break=SA}]")
_HAN = regex.compile(r"\p{Han}")
_LETTER = regex.compile(r"\p{L}")
# References count as unspaced above this share of their letters. It is low, as one Chinese character says as much as
# several letters of a name beside it.
UNSPACED_SHARE = 0.1
CHINESE_SHARE = 0.95  # they count as Chinese from this share of Han characters on. Japanese has kana between them


def tokenizer_for(references: Sequence[str]) -> str:
    """sacreBLEU's `zh` for Chinese, `char` for other scripts without spaces between words, and otherwise `13a`."""

    def count(characters: regex.Pattern) -> int:
        return sum(len(characters.findall(text)) for text in references)

    unspaced = count(_UNSPACED)
    if unspaced <= UNSPACED_SHARE * count(_LETTER):
        return "13a"
    return "zh" if count(_HAN) >= CHINESE_SHARE * unspaced else "char"


class Scorer:
    """A scorer is BLEU and chrF, set up to suit a corpus's references. Hosts can count their parts of it apart."""

    def __init__(self, references: Sequence[str], tokenizer: str = "auto") -> None:
        import sacrebleu

        if tokenizer not in TOKENIZERS:
            raise InputError(f"the BLEU tokenizer must be one of {', '.join(TOKENIZERS)}, not {tokenizer!r}")
        if tokenizer == "auto":
            tokenizer = tokenizer_for(references)
        try:
            bleu = sacrebleu.BLEU(force=True, tokenize=tokenizer)
        except RuntimeError:
            extra = tokenizer.removesuffix("-mecab")
            raise InputError(f"the BLEU tokenizer {tokenizer} needs: pip install 'sacrebleu[{extra}]'") from None
        # Where no reference has a 4-gram, plain BLEU is 0 even for exact translations.
        bleu.effective_order = all(len(bleu.tokenizer(text).split()) < bleu.max_ngram_order for text in references)
        self._metrics: dict[str, Any] = {"bleu": bleu, "chrf": sacrebleu.CHRF()}

    def statistics(self, translations: Sequence[str], references: Sequence[str]) -> Int[np.ndarray, " counts"]:
        """The n-gram counts of any number of pairs, none included. Those of a corpus are the sum of its parts'."""
        if len(translations) != len(references):
            raise InputError(f"{len(translations)} translations cannot be scored against {len(references)} references")
        return np.concatenate([_counts(metric, translations, references) for metric in self._metrics.values()])

    def scores(self, statistics: Int[np.ndarray, " counts"]) -> dict[str, Any]:
        """`bleu` and `chrf`, from 0 to 100, with `bleu_signature` and `chrf_signature`."""
        bleu_size = len(_counts(self._metrics["bleu"], [], []))
        parts = np.split(statistics, [bleu_size])
        scores = {}
        for (name, metric), counts in zip(self._metrics.items(), parts, strict=True):
            scores[name] = min(metric._compute_score_from_stats(counts.tolist()).score, 100.0)  # exp(log(100)) > 100
            scores[f"{name}_signature"] = str(metric.get_signature())
        return scores


def translation_scores(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """BLEU and chrF of a whole corpus, with their signatures."""
    scorer = Scorer(references)
    return scorer.scores(scorer.statistics(translations, references))


def _counts(metric: Any, translations: Sequence[str], references: Sequence[str]) -> Int[np.ndarray, " counts"]:
    """An empty pair counts nothing, and gives the result its length where there is no other."""
    return np.sum(metric._extract_corpus_statistics(["", *translations], [["", *references]]), axis=0, dtype=np.int32)
