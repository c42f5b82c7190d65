"""`demo:train`, `demo:val` and `demo:test`: a generated English-to-German corpus.

The grammar is small, but it cannot be copied word by word: articles and adjectives follow gender and case, verbs go
last in subordinate clauses, and "it" becomes er, sie, es or ihn after the one thing that the sentence names.
"""

import functools
import random
import zlib
from collections.abc import Sequence

from transformer_jax.data.tables import Dataset, DatasetPart, RecordTable
from transformer_jax.errors import InputError

SIZES = {"train": 20_000, "val": 200, "test": 500}
GENDERS = "mfn"


def _words(text: str) -> list[list[str]]:
    """Entries of the form english/german, where a noun adds its gender."""
    return [entry.split("/") for entry in text.split()]


PEOPLE = _words(
    "man/Mann/m teacher/Lehrer/m father/Vater/m doctor/Arzt/m cook/Koch/m brother/Bruder/m woman/Frau/f "
    "mother/Mutter/f sister/Schwester/f aunt/Tante/f daughter/Tochter/f child/Kind/n girl/Mädchen/n"
)
THINGS = _words(
    "table/Tisch/m chair/Stuhl/m key/Schlüssel/m ball/Ball/m coat/Mantel/m hat/Hut/m lamp/Lampe/f door/Tür/f "
    "bag/Tasche/f bottle/Flasche/f clock/Uhr/f cup/Tasse/f book/Buch/n house/Haus/n car/Auto/n picture/Bild/n "
    "bed/Bett/n knife/Messer/n"
)
TRAITS = _words("old/alt young/jung small/klein clever/klug friendly/freundlich happy/glücklich")
QUALITIES = _words("old/alt new/neu small/klein big/groß red/rot green/grün beautiful/schön cheap/billig heavy/schwer")
VERBS = _words("sees/sieht buys/kauft finds/findet needs/braucht sells/verkauft loves/liebt paints/malt has/hat")
GIVING_VERBS = _words("gives/gibt shows/zeigt brings/bringt sends/schickt")

# Masculine, feminine and neuter, by case.
DEFINITE = {"nom": ("der", "die", "das"), "acc": ("den", "die", "das"), "dat": ("dem", "der", "dem")}
INDEFINITE = {"nom": ("ein", "eine", "ein"), "acc": ("einen", "eine", "ein"), "dat": ("einem", "einer", "einem")}
AFTER_DEFINITE = {"nom": ("e", "e", "e"), "acc": ("en", "e", "e"), "dat": ("en", "en", "en")}
AFTER_INDEFINITE = {"nom": ("er", "e", "es"), "acc": ("en", "e", "es"), "dat": ("en", "en", "en")}
PRONOUNS = {"nom": ("er", "sie", "es"), "acc": ("ihn", "sie", "es")}

SENTENCES = (
    ("{who} {does} {what}.", "{who} {does} {what}."),
    ("{who} {does} {what} because it is {quality}.", "{who} {does} {what}, weil {it_nom} {quality} ist."),
    ("{thing} is {quality}, but {who} {does} it.", "{thing} ist {quality}, aber {who} {does} {it_acc}."),
    ("if {thing} is {quality}, {who} {does} it.", "wenn {thing} {quality} ist, {does} {who} {it_acc}."),
    ("{who} {gives} {whom} {what}.", "{who} {gives} {whom} {what}."),
    (
        "{who} {gives} {whom} {what} although it is {quality}.",
        "{who} {gives} {whom} {what}, obwohl {it_nom} {quality} ist.",
    ),
    ("{who} knows that {other} {does} {what}.", "{who} weiß, dass {other} {what} {does}."),
    ("{who} helps {whom} because {other} {does} {what}.", "{who} hilft {whom}, weil {other} {what} {does}."),
)


def _noun_phrase(
    rng: random.Random, noun: Sequence[str], case: str, adjectives: Sequence[Sequence[str]]
) -> tuple[str, str]:
    """A noun with an article and perhaps an adjective, in English and in German."""
    english, german, gender_letter = noun
    gender = GENDERS.index(gender_letter)
    is_definite = rng.random() < 0.6
    if rng.random() < 0.4:
        english_adjective, german_adjective = rng.choice(adjectives)
        endings = AFTER_DEFINITE if is_definite else AFTER_INDEFINITE
        english = f"{english_adjective} {english}"
        german = f"{german_adjective}{endings[case][gender]} {german}"
    if is_definite:
        return f"the {english}", f"{DEFINITE[case][gender]} {german}"
    article = "an" if english[0] in "aeiou" else "a"
    return f"{article} {english}", f"{INDEFINITE[case][gender]} {german}"


def _sentence(rng: random.Random) -> list[str]:
    """A sentence in English and in German. Stored runs resume on these, so the order of the draws must not change."""
    who, whom, other = rng.sample(PEOPLE, 3)
    thing = rng.choice(THINGS)
    gender = GENDERS.index(thing[2])
    parts: dict[str, Sequence[str]] = {
        "who": _noun_phrase(rng, who, "nom", TRAITS),
        "whom": _noun_phrase(rng, whom, "dat", TRAITS),
        "other": _noun_phrase(rng, other, "nom", TRAITS),
        "thing": _noun_phrase(rng, thing, "nom", QUALITIES),
        "what": _noun_phrase(rng, thing, "acc", QUALITIES),
        "quality": rng.choice(QUALITIES),
        "does": rng.choice(VERBS),
        "gives": rng.choice(GIVING_VERBS),
        "it_nom": ("it", PRONOUNS["nom"][gender]),
        "it_acc": ("it", PRONOUNS["acc"][gender]),
    }
    pair = []
    for language, template in enumerate(rng.choice(SENTENCES)):
        text = template.format(**{name: part[language] for name, part in parts.items()})
        pair.append(text[0].upper() + text[1:])
    return pair


def _split_of(english: str) -> str:
    """A hash of the English sentence decides its split, so no sentence is in two."""
    tenth = zlib.crc32(english.encode()) % 10
    return {0: "val", 1: "test"}.get(tenth, "train")


def pairs(split: str) -> list[list[str]]:
    """The English and German sentences of a split."""
    if split not in SIZES:
        raise InputError(f"demo:{split}: the splits are {', '.join(SIZES)}")
    rng = random.Random(split)
    by_english: dict[str, list[str]] = {}
    while len(by_english) < SIZES[split]:
        pair = _sentence(rng)
        if _split_of(pair[0]) == split:
            by_english[pair[0]] = pair
    return list(by_english.values())


def dataset(name: str) -> Dataset:
    records = [{"en": english, "de": german} for english, german in pairs(name.removeprefix("demo:"))]
    table = RecordTable(name, functools.partial(enumerate, records, 1))
    return Dataset(name, (DatasetPart(table, file=None, identity=records),))
