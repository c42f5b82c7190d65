"""Placeholders, addresses and emoji: finding them, mending an output, and teaching a translator to copy them."""

import dataclasses
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_jax as tj
from tests.support import random_params, small_config, tokenizer
from transformer_jax.config.schema import Config, DataConfig
from transformer_jax.data import demo
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.errors import InputError
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tasks import Translation, copying, task_for
from transformer_jax.tokenizers.placeholders import _SPAN, SLOTS, is_plain_pair, protect
from transformer_jax.tokenizers.vocabulary import VocabularyPlan
from transformer_jax.training import vocabulary

SPANS = [
    *("{name}", "{}", "{1}", "{0:.2f}", "{{ user.name }}", "${total}", "%d", "%1$s", "%(city)s", "%.2f", "%USER%"),
    *("https://example.com/a_(b)?c=1&d=%20#e", "www.example.de/Köln", "example.org/a", "https://example.jp/wiki/東京"),
    *("anna.berg+x@mail.example.com", "😀😀", "👨\u200d👩\u200d👧", "👍🏽", "🇩🇪", "1️⃣", "❤️"),
]
EXAMPLES = [Example(pair, "pairs", line) for line, pair in enumerate(demo.pairs("val"), 1)]


@functools.cache
def translator():
    plan = VocabularyPlan(500, symbols=("<formal>", "[news.com]", "{name}"))
    pieces = Translation.train_tokenizer(Corpus("pairs", lambda: iter(EXAMPLES)), plan)
    return task_for(small_config(vocab_size=pieces.vocab_size), pieces)


def test_a_span_is_found_without_the_punctuation_around_it():
    for span in SPANS:
        for frame in "_", "See _.", "(_), he said", '"_"!', "これは_。":
            protected = protect(frame.replace("_", span))
            assert protected.text == frame.replace("_", "{0}")
            assert protected.restore(protected.text) == frame.replace("_", span)


def test_ordinary_text_stays_text():
    for text in (
        "50% discount",
        "50%discount",
        "a 5 % sum",
        "100%ig",
        "{",
        "{a, b}",
        "a @ b",
        "@anna",
        "©2020 #1",
        "e.g.",
    ):
        assert protect(text).spans == ()


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("{a} sees %s.", "{1} sieht {0}.", "%s sieht {a}."),
        ("{1} sees {0}.", "{0} sieht {1}.", "{1} sieht {0}."),
        ("He sees %s.", "Er {0} sieht {0}.", "Er %s sieht."),
        ("He sees it.", "Er sieht {2} es {0}.", "Er sieht es."),
        ("He sees %s.", "Er sieht.", "Er sieht %s."),
        ("He sees %s…", "Er sieht…", "Er sieht %s…"),
        ("%s He sees it. 😀", "Er sieht es.", "%s Er sieht es. 😀"),
        ("He sees %d big dogs.", "Er sieht große Hunde.", "Er sieht %d große Hunde."),
        ("On www.a.de it is.", "Auf{0}-Seiten.", "Auf www.a.de -Seiten."),
        ("It is %dpx, %s says.", "Es ist {0}px,{1}sagt es.", "Es ist %dpx,%s sagt es."),
        ("%d / %d 😀", "Ein Hund.", "%d / %d 😀"),
        ("a {a} {b} {c} {d} {e}", "b {0} {1} {2} {3} {0}", "b {a} {b} {c} {d} {e}"),
    ],
)
def test_an_output_is_restored_and_mended(source, output, expected):
    assert protect(source).restore(output) == expected


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.sampled_from([*SPANS, "dog", "sees"]), max_size=8),
    st.lists(st.sampled_from([*SLOTS, "Hund", " ", " ", ".", "{", "1}", "犬"]), max_size=12),
)
def test_any_output_gets_each_span_exactly_once(words, output):
    restored = protect(" ".join(words)).restore("".join(output))
    for span in sorted(SPANS, key=len, reverse=True):
        assert restored.count(span) == words.count(span)
        restored = restored.replace(span, "|")
    assert not any(slot in restored for slot in SLOTS)


@settings(max_examples=100, derandomize=True)
@given(
    st.lists(st.sampled_from([*SPANS, "mailto:Anna", "www.X", "a", "com", " ", ".", ":", "/", "$", "{"]), max_size=3)
)
def test_the_shortcuts_miss_no_span_of_the_full_search(parts):
    source = "".join(parts)
    expected = [(found[0], bool(found["address"])) for found in _SPAN.finditer(source)]
    assert [(span.text, span.is_address) for span in protect(source).spans] == expected
    assert not (expected and is_plain_pair(source, ""))


def test_a_span_that_only_cleaning_reveals_is_swapped_too():
    hidden, plain = (Example((f"See a.{gap}com", "Sieh a.com"), "pairs", 1) for gap in ("\u200b", ""))
    assert translator().encode([hidden]) == translator().encode([plain])


def test_a_target_that_spells_a_slot_of_its_own_comes_back_as_it_was():
    for source, target in ("Print x.", 'print("{0}".format(x))'), ("Print %s.", 'print("%s {0} {1}")'):
        protected = protect(source)
        assert protected.restore(protected.protect_target(target)) == target


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_corpus_whose_targets_leave_out_addresses_does_not_get_them_forced_in(is_kept):
    def with_address(example):
        source, target = example.texts
        address = f" https://example.com/{example.line}"
        return example._replace(texts=(source + address, target + address * is_kept))

    corpus = Corpus("pairs", lambda: map(with_address, EXAMPLES[:40]))
    trained = Translation.train_tokenizer(corpus, VocabularyPlan(400))
    for pieces in trained, Translation.borrow_tokenizer(tokenizer(), corpus):
        task = task_for(small_config(vocab_size=pieces.vocab_size), pieces)
        [output] = task.output_texts(task.prompts(["See www.a.de"], str), pieces.encode_targets(["Sieh"]))
        assert output == ("Sieh www.a.de" if is_kept else "Sieh")


def test_a_tag_that_looks_like_an_address_does_not_switch_them_off():
    assert not copying.drops_spans([("[news.com] A dog.", "Ein Hund.")] * 100)


def test_a_held_out_pair_is_measured_with_its_slots():
    address = "https://example.com/" + "x/" * 100
    corpus = Corpus("pairs", lambda: iter([Example((f"A dog {address}", f"Ein Hund {address}"), "pairs", 1)]))
    assert len(list(translator().usable_held_out(corpus, max_length=20).read())) == 1


def test_the_lexicon_holds_words_that_translate_each_other():
    nouns = {"dog": "Hund", "cat": "猫", "tea": "Tee", "ball": "Ball", "table": "テーブル"} | {
        f"a{n}": f"b{n}" for n in range(15)
    }
    pairs = [(f"the {a} and {b}", f"der {nouns[a]} und {nouns[b]}") for a in nouns for b in nouns if a != b]
    assert copying.learn_lexicon(pairs) == {word: [translation.lower()] for word, translation in nouns.items()}


def test_made_up_placeholders_stand_for_the_same_words_on_both_sides():
    lexicon = {"dog": ["hund"], "cat": ["katze"]}
    taught = 0
    for number in range(1000):
        pair = f"dog sees cat x{number}.", f"Katze sieht Hund y{number}."
        source, target = copying.with_placeholders(*pair, lexicon)
        taught += (source, target) != pair
        protected = protect(source)
        assert protected.is_carried_by(protected.protect_target(target))
        assert ("dog" in source, "cat" in source) == ("Hund" in target, "Katze" in target)
        if "dog" not in source:
            assert source.partition(" sees")[0].split()[-1] == target.partition("sieht ")[2].split()[0]
    assert 70 < taught < 130


def test_only_training_gets_made_up_placeholders_in_any_order_and_after_the_tag():
    task = translator()
    slot = task.tokenizer.symbols["{0}"]
    tagged = [example._replace(texts=("<formal> " + example.texts[0], example.texts[1])) for example in EXAMPLES]
    assert not any(slot in encoded.target for encoded in task.encode(tagged))
    taught = task.encode_for_training(tagged)
    assert any(slot in encoded.target for encoded in taught)
    assert taught == task.encode_for_training(tagged[::-1])[::-1]
    assert all(text.startswith("<formal> ") for text in task.tokenizer.decode([each.context for each in taught]))


def test_made_up_placeholders_cost_no_pair_its_place_in_training():
    pairs = zip(EXAMPLES, translator().encode(EXAMPLES), translator().encode_for_training(EXAMPLES), strict=True)
    example, plain = next(
        (example, plain) for example, plain, taught in pairs if len(taught.target) > len(plain.target)
    )
    just_fits = dataclasses.replace(translator(), max_length=max(len(plain.context), len(plain.target)))
    assert just_fits.encode_for_training([example]) == [plain]


def test_scoring_reads_a_pair_as_translating_does():
    task = translator()
    source = "[news.com] {name} sees www.a.de/b."
    [prompt] = task.prompts([source], str)
    [written] = task.tokenizer.encode_targets(["{1} sieht {0}."])
    [translation] = task.output_texts([prompt], [written])
    assert task.tokenizer.decode([prompt.tokens]) == ["[news.com] {0} sees {1}."]
    assert translation == "www.a.de/b sieht {name}."

    pairs = [Example((source, target), "", 1) for target in (translation, "{1} sieht {0}.")]
    scored, spelt = task.scorable(pairs, "")
    assert (scored.context, scored.target) == (prompt.tokens, [*written, task.tokenizer.end_id])
    assert not set(spelt.target) & set(task.tokenizer.symbols.values())


def test_a_prefix_cannot_hold_one():
    def check(prefix):
        vocabulary.check_prefixes(Config(data=DataConfig(train="a,b", prefix=prefix)), translator().tokenizer)

    check("[news.com] ")  # a reserved tag, though it looks like an address
    with pytest.raises(InputError, match="holds 🇩🇪"):
        check("🇩🇪 ")


def test_a_tokenizer_from_before_reads_them_as_text():
    task = task_for(small_config(vocab_size=700), tokenizer())
    [prompt] = task.prompts(["{name} sees {0}."], str)
    assert task.output_texts([prompt], [prompt.tokens]) == ["{name} sees {0}."]
    assert task.tokenizer.decode([prompt.tokens]) == ["{name} sees {0}."]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["native", "huggingface"])
def test_even_a_random_model_keeps_them_and_so_does_its_export(tmp_path, form):
    pieces = translator().tokenizer
    config = small_config(vocab_size=pieces.vocab_size)
    export_model(SavedModel(config, random_params(config), pieces), tmp_path / "model", form)
    assert load_model(tmp_path / "model").tokenizer.keeps_placeholders
    translations = tj.load(tmp_path / "model").translate([f"The dog sees {span} here." for span in SPANS], beams=1)
    assert [text.count(span) for text, span in zip(translations, SPANS, strict=True)] == [1] * len(SPANS)
