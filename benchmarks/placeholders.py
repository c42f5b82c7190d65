"""Counts the placeholders, addresses and emoji that come through a translation unchanged.

    python benchmarks/placeholders.py MODEL test.en test.de [LINES]

Each of the first LINES sources (200 by default) gets one to three of them, between random words or at an end. It
reports what `translate` gives, what the model gives before mending, and the scores of the text around them.
"""

import random
import sys
from pathlib import Path

import sacrebleu

import transformer_jax as tj
from transformer_jax.tokenizers.placeholders import SLOTS, protect

SPANS = [
    *("{name}", "{count}", "{0}", "{{user}}", "${total}", "%d", "%s", "%1$s", "%(city)s", "%.2f"),
    *("https://example.com/a/b?id=7&q=x_y", "http://example.org/index.html", "www.example.net/Shop"),
    *("anna.berg@example.com", "help+de@mail.example.org", "😀", "👍🏽", "🇩🇪", "❤️"),
]
SHOWN = 6


def with_spans(line, rng):
    words = line.split()
    spans = rng.sample(SPANS, rng.randint(1, 3))
    for span in spans:
        words.insert(rng.randint(0, len(words)), span)
    return " ".join(words), spans


def without(text, spans):
    for span in spans:
        text = text.replace(f" {span}", "").replace(span, "")
    return text.strip()


def main(name, source_file, reference_file, count=200):
    sources, references = (
        Path(path).read_text(encoding="utf-8").split("\n")[: int(count)] for path in (source_file, reference_file)
    )
    rng = random.Random(0)
    lines, spans = zip(*(with_spans(source, rng) for source in sources), strict=True)
    total = sum(map(len, spans))

    model = tj.load(name)
    plain = model.translate(sources)
    outputs = model.translate(lines)
    for line, output in zip(lines[:SHOWN], outputs, strict=False):
        print(f"{line}\n  {output}")
    kept = sum(output.count(span) == 1 for output, own in zip(outputs, spans, strict=True) for span in own)
    print(f"unchanged, and there once: {kept} of {total} ({kept / total:.1%})")

    if model.tokenizer.keeps_placeholders:
        unmended = tj.load(name)
        unmended.tokenizer = model.tokenizer.with_conventions(keeps_placeholders=False)
        protected = list(map(protect, lines))
        raw = unmended.translate([source.text for source in protected])
        pairs = list(zip(protected, raw, strict=True))
        carried = sum(output.count(span.slot) == 1 for source, output in pairs for span in source.spans)
        print(f"carried by the model itself: {carried} of {total} ({carried / total:.1%})")
        print(f"lines that needed no mending: {sum(source.is_carried_by(output) for source, output in pairs)}")
        invented = sum(any(slot in output for slot in SLOTS) for output in unmended.translate(sources))
        print(f"lines without any in which it invents one: {invented}")

    for title, texts in {"without them": plain, "around them": list(map(without, outputs, spans))}.items():
        bleu = sacrebleu.corpus_bleu(texts, [references]).score
        chrf = sacrebleu.corpus_chrf(texts, [references]).score
        print(f"the text {title}: BLEU {bleu:.1f}, chrF {chrf:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
