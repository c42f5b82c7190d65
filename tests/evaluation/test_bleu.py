import pytest
import sacrebleu

from transformer_jax.data import demo
from transformer_jax.errors import InputError
from transformer_jax.evaluation.bleu import Scorer


def scores(translations, references, tokenizer="auto"):
    scorer = Scorer(references, tokenizer)
    return scorer.scores(scorer.statistics(translations, references))


def test_bleu_is_sacrebleu_on_raw_text():
    found = scores(["a b c d"], ["a b c d e"])
    assert (
        found["bleu"] == pytest.approx(77.88, abs=0.01)
        and "nrefs:1|case:mixed|eff:no|tok:13a" in found["bleu_signature"]
    )
    assert scores(["a b c d", "e f g h"], ["a b c d", "w x y z"])["bleu"] == pytest.approx(50)
    assert scores(["a b c"], ["a b c d"])["bleu"] == 0  # only short references change the formula
    with pytest.raises(InputError, match=r"2 translations .* 1 references"):
        scores(["a", "b"], ["a"])


@pytest.mark.parametrize(
    ("reference", "signature"),
    [
        ("我喜欢喝茶。", "eff:no|tok:zh"),
        ("我用iPhone和MacBook Pro。", "eff:no|tok:zh"),
        ("私はお茶が好きです。", "eff:no|tok:char"),
        ("나는 차를 좋아한다.", "eff:no|tok:char"),
        ("ฉันชอบดื่มชา", "eff:no|tok:char"),
        ("ខ្ញុំចូលចិត្តតែ", "eff:no|tok:char"),
        ("ຂ້ອຍມັກຊາ", "eff:no|tok:char"),
        ("ကျွန်တော်လက်ဖက်ရည်ကြိုက်တယ်", "eff:no|tok:char"),
        ("ང་ཇ་ལ་དགའ།", "eff:no|tok:char"),
        ("Das Zeichen 茶 bedeutet Tee.", "eff:no|tok:13a"),
        ("Я очень люблю чай.", "eff:no|tok:13a"),
        ("Danke.", "eff:yes|tok:13a"),
        ("好。", "eff:yes|tok:zh"),
    ],
)
def test_an_exact_translation_scores_100_in_any_script(reference, signature):
    found = scores([reference], [reference])
    assert found["bleu"] == pytest.approx(100) and found["chrf"] == 100 and signature in found["bleu_signature"]


def test_the_counts_of_parts_add_up_to_sacrebleus_scores_of_the_whole():
    references = [target for _, target in demo.pairs("val")[:30]]
    translations = [" ".join(text.split()[index % 3 :]) for index, text in enumerate(references)]
    scorer = Scorer(references)
    found = scorer.scores(
        sum(scorer.statistics(translations[a:b], references[a:b]) for a, b in [(0, 7), (7, 7), (7, 30)])
    )
    assert found["bleu"] == sacrebleu.corpus_bleu(translations, [references]).score
    assert found["chrf"] == sacrebleu.corpus_chrf(translations, [references]).score


def test_a_tokenizer_that_would_download_or_is_not_installed_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"one of auto, 13a, .* not 'flores200'"):
        Scorer(["a"], "flores200")
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(InputError, match=r"pip install 'sacrebleu\[ja\]'"):
        Scorer(["a"], "ja-mecab")
