"""Carrying placeholders, URLs, e-mail addresses and emoji through a translation unchanged.

The model never sees them. Each is swapped for a *slot*, which the model has learned to copy, and put back afterwards:

    source        Hello {name}, see https://example.com/a
    model reads   Hello {0}, see {1}
    model writes  Hallo {0}, siehe {1}
    translation   Hallo {name}, siehe https://example.com/a

All of this works on text, so it serves any decoder, those of other libraries included. A slot that a user writes is a
placeholder like any other, so it comes back as it was.
"""

import collections
import dataclasses
import re
from typing import NamedTuple

import regex

from transformer_jax.tokenizers.base import pattern_of

SLOTS = ("{0}", "{1}", "{2}", "{3}")  # a text with more spans than these uses them again, in turn
WORD_JOINER = "\u2060"  # invisible
# How a target spells what looks like a slot without being one of its source's spans.
ESCAPED_SLOTS = {slot: f"{slot[0]}{WORD_JOINER}{slot[1:]}" for slot in SLOTS}

UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}"  # in these scripts no space shows where a URL ends

_BRACES = r"\{\{ ?[\w.]+ ?\}\}|[$%#]?\{[\w.\[\]]*(?:![rsa])?(?::[^{}\s]{1,20})?\}"  # {{name}}, ${name}, {0:.2f}
_PRINTF = (  # %s, %1$d, %(name)s, %.2f, %dpx and %NAME%, but not "50%discount"
    r"(?<!\d)%(?:[A-Z_]{2,}%|(?:\d+\$|\(\w+\))?[-+0#]?\d*(?:\.\d+)?l{0,2}"
    r"(?:d(?!\p{Latin}{3})|[sifuxXgeEcr@](?!\p{Latin}))(?:%%)?)"
)
_URL_CHARACTER = rf"(?:[[\w!#$%&'*+,./:;=?@~-]--[{UNSPACED}]]|(?<=[/=#_])[[{UNSPACED}]&&\w]++)"
_URL_REST = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\)|\{{\w*\}})+(?<![!',.:;?*])"  # a sentence's marks stay outside
_URL = rf"(?<![A-Za-z0-9])(?:[A-Za-z][A-Za-z0-9+]{{1,15}}://|www\.|mailto:){_URL_REST}"
_DOMAIN = (
    rf"(?<![\p{{Latin}}0-9.-])(?:[\p{{Latin}}0-9-]{{1,63}}\.){{1,8}}(?:com|org|net|edu|gov|io)(?![\p{{Latin}}0-9])"
    rf"(?:\.[a-z]{{2}}(?!\p{{Latin}}))?(?:(?=/){_URL_REST})?"
)
_EMAIL = r"(?<![\p{Latin}0-9_.+-])[\p{Latin}0-9_.+-]{1,64}@(?:[\p{Latin}0-9-]{1,63}\.){1,8}[A-Za-z]{2,}"
_EMOJI = r"(?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}--[©®™‼⁉〰〽]]|\p{Emoji}[\ufe0f\u20e3])\X)+"
_SPAN = regex.compile(f"(?P<address>{_URL}|{_EMAIL}|{_DOMAIN})|{_BRACES}|{_PRINTF}|{_EMOJI}", regex.VERSION1)
_BRACED_SPAN = regex.compile(_BRACES, regex.VERSION1)
# Every other span has a hint, and most texts have none. `re` is quickest with a pattern that starts with one set.
_HINT = re.compile(
    r"[%@\u20e3-\u2bff\ufe0f\u3297\u3299\U0001f000-\U0001ffff:.]"
    r"(?:(?<![:.])|(?<=:)/|(?<=mailto:)|(?<=\.)[a-z]|(?<=www\.))"  # a colon or a full stop is one only in an address
)

_SLOT = re.compile(f"({pattern_of(SLOTS).pattern})")
_LETTER = regex.compile(rf"[\w--[{UNSPACED}]]", regex.VERSION1)
_CONTINUES_ADDRESS = regex.compile(rf"[!',.:;?]*(?:{_LETTER.pattern}|[#$%&+/=@~({{-])", regex.VERSION1)
_BETWEEN_WORDS = regex.compile(r"(?<=\S)(?= )|(?<=\p{Hiragana})(?=[\p{Han}\p{Katakana}])|(?<=[\u3001\uff0c])")
_FINAL_MARKS = regex.compile(r"(?r)\s*\p{Sentence_Terminal}*$")


class Span(NamedTuple):
    """A stretch of a source that a translation keeps as it is."""

    text: str
    slot: str
    start: int  # of the slot, in the protected source
    is_address: bool  # a URL or an e-mail address, which whatever follows without a space would change


@dataclasses.dataclass(frozen=True)
class Protected:
    """A source as the model reads it, and the spans that were taken out of it."""

    text: str
    spans: tuple[Span, ...] = ()

    def restore(self, output: str) -> str:
        """A model's output with each span exactly once. A slot too many goes, and a missing one is put in."""
        if self.spans and not any(map(str.isalnum, _SLOT.sub("", self.text))):
            output = self.text  # it has nothing to translate
        output = self._with_missing_slots(self._without_surplus_slots(output))

        waiting: dict[str, list[Span]] = collections.defaultdict(list)
        for span in reversed(self.spans):
            waiting[span.slot].append(span)
        output = _SLOT.sub(lambda found: self._set_apart(waiting[found[0]].pop(), found), output)
        for slot, escaped in ESCAPED_SLOTS.items():
            output = output.replace(escaped, slot)
        return output

    def is_carried_by(self, output: str) -> bool:
        """Whether a model's output has just the source's slots, and so needs no mending."""
        return sorted(_SLOT.findall(output)) == sorted(span.slot for span in self.spans)

    def protect_target(self, target: str) -> str:
        """A translation as the model would write it: the inverse of `restore`."""
        if not self.spans and "{" not in target:
            return target
        swaps = ESCAPED_SLOTS | {span.text: span.slot for span in self.spans}
        return pattern_of(swaps).sub(lambda found: swaps[found[0]], target)

    def _without_surplus_slots(self, output: str) -> str:
        room = collections.Counter(span.slot for span in self.spans)
        kept, *rest = _SLOT.split(output)
        for slot, following in zip(rest[::2], rest[1::2], strict=True):
            room[slot] -= 1
            if room[slot] >= 0:
                kept += slot + following
            elif following[:1].isalnum():
                kept += following
            else:
                kept = kept.removesuffix(" ") + following
        # The text on the two sides of a slot that went may have met to spell another.
        return output if kept == output else self._without_surplus_slots(kept.strip())

    def _with_missing_slots(self, output: str) -> str:
        present = collections.Counter(_SLOT.findall(output))
        for span in self.spans:
            present[span.slot] -= 1
            if present[span.slot] < 0:
                place = self._place_for(span, output)
                space = " " if output[place : place + 1].isalnum() or not place else ""
                output = f"{output[:place]} {span.slot}{space}{output[place:]}".strip()
        return output

    def _place_for(self, span: Span, output: str) -> int:
        """Where a dropped slot goes: between two words, about as far into the output as it was into the source."""
        before = _SLOT.sub("", self.text[: span.start])
        after = _SLOT.sub("", self.text[span.start :])
        if not after.strip():
            return len(output)
        if not before.strip():
            return 0
        last_word_end = before_final_marks(output.replace("…", "."))
        if not any(map(str.isalnum, after)):
            return last_word_end
        wanted = len(output) * len(before) / (len(before) + len(after))
        gaps = [gap.start() for gap in _BETWEEN_WORDS.finditer(output)]
        return min([*gaps, last_word_end], key=lambda gap: abs(gap - wanted))

    def _set_apart(self, span: Span, found: re.Match[str]) -> str:
        """The span's text for a slot that was `found` in an output, with a space where it would run into a word."""
        output = found.string
        follows_word = bool(found.start() and _LETTER.match(output, found.start() - 1))
        if span.is_address:
            space_before = follows_word
            space_after = bool(_CONTINUES_ADDRESS.match(output, found.end()))
        else:  # unless it did so in the source, as in "%dpx"
            followed_word = bool(span.start and _LETTER.match(self.text, span.start - 1))
            preceded_word = bool(_LETTER.match(self.text, span.start + len(span.slot)))
            space_before = follows_word and not followed_word
            space_after = bool(_LETTER.match(output, found.end())) and not preceded_word
        return " " * space_before + span.text + " " * space_after


def before_final_marks(text: str) -> int:
    """The place where the text's last word ends, and the punctuation that closes its sentence begins."""
    return _FINAL_MARKS.search(text).start()


def is_span(text: str) -> bool:
    """Whether the whole text is one placeholder, address or run of emoji."""
    return bool(_SPAN.fullmatch(text))


def is_plain_pair(source: str, target: str) -> bool:
    """Whether a quick look shows that protecting would change neither text. That settles most pairs of a corpus."""
    return "{" not in source and "{" not in target and not _HINT.search(source)


def protect(source: str) -> Protected:
    """The source with a slot in the place of each span. Equal spans get the same slot."""
    has_hint = _HINT.search(source)
    if not has_hint and "{" not in source:
        return Protected(source)
    slots: dict[str, str] = {}
    spans = []
    shortened = 0  # by so many characters, up to here

    def swap(found: regex.Match) -> str:
        nonlocal shortened
        slot = slots.setdefault(found[0], SLOTS[len(slots) % len(SLOTS)])
        spans.append(Span(found[0], slot, found.start() - shortened, is_address=found.lastgroup == "address"))
        shortened += len(found[0]) - len(slot)
        return slot

    text = (_SPAN if has_hint else _BRACED_SPAN).sub(swap, source)
    return Protected(text, tuple(spans))
