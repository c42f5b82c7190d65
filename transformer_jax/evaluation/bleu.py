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
RESAMPLES = 1000  # of the paired bootstrap, as in sacreBLEU's command
MOST_RESAMPLED_LINES = 50_000  # sacreBLEU holds all resamples at once, which takes 80 kB for each line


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
        self._bleu_size = len(_counts(bleu, [], [[]]))

    def statistics(self, translations: Sequence[str], *references: Sequence[str]) -> Int[np.ndarray, " counts"]:
        """The n-gram counts of any number of lines, none included. Those of a corpus are the sum of its parts'.

        Each of `references` has a text for every translation.
        """
        for texts in references:
            if len(translations) != len(texts):
                raise InputError(f"{len(translations)} translations cannot be scored against {len(texts)} references")
        return np.concatenate([_counts(metric, translations, references) for metric in self._metrics.values()])

    def scores(self, statistics: Int[np.ndarray, " counts"]) -> dict[str, Any]:
        """`bleu` and `chrf`, from 0 to 100, with `bleu_signature` and `chrf_signature`."""
        parts = np.split(statistics, [self._bleu_size])
        scores: dict[str, Any] = {}
        for (name, metric), counts in zip(self._metrics.items(), parts, strict=True):
            scores[name] = _within_100(metric._compute_score_from_stats(counts.tolist()).score)
            scores[f"{name}_signature"] = str(metric.get_signature())
        return scores

    def paired_bootstrap(self, systems: Sequence[Sequence[str]], *references: Sequence[str]) -> list[dict[str, Any]]:
        """The `scores` of each system's translations, with sacreBLEU's paired bootstrap test against the first.

        That adds `bleu_mean` and `bleu_ci`, which is half of the 95% confidence interval around that mean. All systems
        but the first also get `bleu_p_value`. The same goes for `chrf`.
        """
        from sacrebleu.significance import PairedTest

        if len(systems[0]) > MOST_RESAMPLED_LINES:
            raise InputError(
                f"the paired bootstrap takes at most {MOST_RESAMPLED_LINES:,} lines, not {len(systems[0]):,}: "
                "compare the systems on a sample, or score each alone"
            )
        test = PairedTest([("", texts) for texts in systems], self._metrics, references, "bs", RESAMPLES)
        signatures, results = test()
        all_scores: list[dict[str, Any]] = [{} for _ in systems]
        for name, (own_name, signature) in zip(self._metrics, signatures.items(), strict=True):
            metric_results: list[Any] = results[own_name]
            for scores, result in zip(all_scores, metric_results, strict=True):
                scores[name] = _within_100(result.score)
                scores[f"{name}_signature"] = str(signature)
                scores[f"{name}_mean"] = _within_100(float(result.mean))
                scores[f"{name}_ci"] = float(result.ci)
                if result.p_value is not None:
                    # sacreBLEU counts only the resamples that differ by more, and so finds a tie highly significant.
                    is_tie = result.score == metric_results[0].score
                    scores[f"{name}_p_value"] = 1.0 if is_tie else result.p_value
        return all_scores


def translation_scores(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """BLEU and chrF of a whole corpus, with their signatures."""
    scorer = Scorer(references)
    return scorer.scores(scorer.statistics(translations, references))


def _within_100(score: float) -> float:
    return min(score, 100.0)  # exp(log(100)) > 100


def _counts(
    metric: Any, translations: Sequence[str], references: Sequence[Sequence[str]]
) -> Int[np.ndarray, " counts"]:
    """An empty line counts nothing, and gives the result its length where there is no other."""
    by_line = metric._extract_corpus_statistics(["", *translations], [["", *texts] for texts in references])
    return np.sum(by_line, axis=0, dtype=np.int32)
