import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_jax.tasks.sentences import SINGLE_SHARE, join_sentences, single_sentence_share, split_sentences

SPEECH = [
    'The minister said: "We have looked at every one of the proposals that the committee put before us last spring.',
    "None of them would have paid for itself within the lifetime of the bridge.",
    'We will therefore start again."',
]


@pytest.mark.parametrize(
    "sentences",
    [
        ["The girl buys the lamp.", "The woman sells the book."],
        ["He is older than me.", "Is he?", "He is 20.", "She is 30!"],
        ["Dr. J. R. Smith of the U.S. Navy paid $4.50 at Ft. Meade, e.g. for tea.", "Then he left."],
        ['"Is it far?" she asked.', '"No," he said.'],
        ['He shouted "Stop. Go home." and left.'],
        ['"The girl buys the lamp.', 'The woman sells the book."'],
        ["„Das Mädchen kauft die Lampe.", "Die Frau verkauft das Buch.“"],
        ['"Go to bed.', "It is 5.", 'Are you up?"'],
        SPEECH,
        ["It was the '90s.", "The girl buys the lamp.", "The girls' lamp is cheap."],
        ["It was the ‘90s.", "The girls’ lamp is cheap."],
        ["'Tis late.", "We saw 'Jaws'.", "The boys' room is dark."],
        ["He shouted 'Stop. Go home.' and left."],
        ['The girl buys the lamp 5" wide.', "The woman sells the book.", 'The man buys the 7" lamp.'],
        ["The lamp is 5”.", "The man is 6'2\".", 'He saw "Apollo 13".', 'He shouted "Stop. Go." at the 7” lamp.'],
        ["I am sad :(", "It rained.", "We stayed in.", "Now I am happy :)", "Bye."],
        ["It rained. :-(", "We stayed in :) and slept."],
        ["The girl buys the lamp.", "(The woman sells the book.", "The man buys the book.)", "The girl sells it."],
        ['(Reuters) He shouted "Stop. Go home." and left.'],
        ["[The woman sells the book.]", "The girl buys it."],
        ["The girl (she is ten. Or so) buys the lamp."],
        ["Das ist gut.", "20 Leute kamen."],
        ["Er ging.", "2019 kam er zurück."],
        ["Es kostet inkl. 19 Prozent max. 20 Euro, vgl. 3 und mind. 4 der Fälle."],
        ["1. Open the lid.", "2. Pour the water.", "3. Close it."],
        ["9. Open it.", "10. Pour the tea.", "11. Close the lid."],
        ["1. Öffnen Sie es.", "2. Gießen Sie das Wasser ein.", "3. Fertig."],
        ["See Eq. 2.", "It is from Sept. 1.", "We left."],
        ["1. Open example.com in Yahoo! and wait... or don't."],
        ["Am 3. Oktober kamen ca. 10 Mio. Menschen bzw. Gäste.", "Im 19. Jahrhundert war das anders."],
        ["The girl buys the lamp.", "iPhones are dear.", "eBay sells them."],
        ["It takes approx. mAh or kWh from Apple Inc. iPhones."],
        ["Sie ist 25.", "Peter ist 30."],
        ["Heute ist 24. Dezember, und er ist 2. Vorsitzender."],
        ["Ende des 19. Jahrhunderts"],
        ["Tengo 20.", "María tiene 30."],
        ["Elle en a 20.", "Marie est là."],
        ["Han kom hjem efter de 2. Verdenskrig."],
        ["Er starb im Alter von 20.", "Wir trauern."],
        ["See https://a.com/x?Y=1 or os.path.Join in Eq. 2 by 5 p.m. EST.", "We close at 6 p.m.", "It is late."],
        ["The girl buys the lamp.", "the woman sells the book."],
        ["the sign says &quot; keep clear . &quot;"],
        ["「はい。」と彼は言った。", "私も行く。"],
        ["Sie braucht mich.", "Die Zahl ging zurück.", "2011 gab es mehr."],
        ["M. Dupont est arrivé avec Mme. Martin.", "Il pleut."],
        ["El Sr. García llegó.", "¿Dónde está la Sra. López?"],
        ["Он живёт на ул. Ленина, т. е. рядом.", "Это правда."],
        ["who is he ?", "talk to me .", "i am here ."],
        ["ごめんなさい。", "早く帰らなくちゃ。"],
        ["我喜欢喝茶。", "你呢？"],
        ["मुझे चाय पसंद है।", "आप कैसे हैं?"],
        ["나는 차를 좋아한다.", "너는 어때?"],
    ],
    ids=lambda sentences: sentences[0][:20],
)
def test_a_line_is_split_where_its_sentences_end_and_nowhere_else(sentences):
    assert split_sentences(join_sentences(sentences)) == sentences


def test_a_very_long_line_is_split_whatever_its_quotation_marks():
    assert split_sentences("“Go to bed. " * 5000) == ["“Go to bed."] * 5000


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*".?!。\"'()„“’ \n\u00a0🙂", "The", "der", "me", "19", "Mr", "茶", ". ", "a" * 200])))
def test_splitting_loses_nothing_but_spaces(parts):
    sentences = split_sentences("".join(parts))
    assert "".join("".join(sentences).split()) == "".join("".join(parts).split()) and all(sentences)


@pytest.mark.parametrize(
    ("sentences", "line"),
    [
        (["Ja.", "", "Nein."], "Ja. Nein."),
        (["我喜欢茶。", "他说：“好！”", "OK。", "好!", "对"], "我喜欢茶。他说：“好！”OK。好!对"),
        (["「はい。」", "コーヒー?", "いいえ。"], "「はい。」コーヒー?いいえ。"),
        (["좋아요.", "네."], "좋아요. 네."),
        (["ฉันชอบชา", "คุณล่ะ"], "ฉันชอบชา คุณล่ะ"),
    ],
)
def test_translations_are_joined_as_their_script_wants(sentences, line):
    assert join_sentences(sentences) == line


def test_a_corpus_is_of_single_sentences_from_95_percent_up():
    assert single_sentence_share(["Mr. Smith is here."] * 95 + ["Go to bed. It is late."] * 5) >= SINGLE_SHARE
    assert single_sentence_share(["Mr. Smith is here."] * 94 + ["Go to bed. It is late."] * 6) < SINGLE_SHARE
