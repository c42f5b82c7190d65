"""Checks a translator's CTranslate2 export: the same greedy translations as ours, and what int8 costs.

    python benchmarks/ctranslate2_export.py MODEL test.en test.de [--lines 1000] [--prefix TEXT]

It fails unless 99% of the lines are the same and int8 loses under 0.5 BLEU, greedily and with the model's beams.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import sentencepiece

import transformer_jax as tj
from transformer_jax.data.lines import read_lines
from transformer_jax.storage.model_io import export_model, read_model

LEAST_SAME = 0.99
MOST_BLEU_LOST = 0.5


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("sources", type=Path)
    parser.add_argument("references", type=Path)
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--prefix", default="")
    return parser.parse_args()


def without_our_package(folder, translator, lines):
    """Greedy translations as the manual's snippet makes them."""
    pieces = sentencepiece.SentencePieceProcessor(f"{folder}/source.spm")
    results = translator.translate_batch(pieces.encode(lines, out_type=str), beam_size=1, max_batch_size=64)
    return [pieces.decode(result.hypotheses[0]) for result in results]


def main():
    args = parse_arguments()
    sources = list(itertools.islice(read_lines(args.sources), args.lines))
    references = list(itertools.islice(read_lines(args.references), args.lines))
    model = tj.load(args.model, dtype="float32")
    passed = True

    def report(title, translations, ours):
        """Prints and returns the share of lines that are ours, and BLEU."""
        same = sum(a == b for a, b in zip(translations, ours, strict=True))
        [scores] = tj.compare([translations], [references])
        quality = f"BLEU {scores['bleu']:5.2f}   chrF {scores['chrf']:5.2f}"
        print(f"  {title:24} {quality}   {same:,} of {len(ours):,} as ours")
        return same / len(ours), scores["bleu"]

    with tempfile.TemporaryDirectory() as folder:
        export_model(read_model(args.model), folder, "ctranslate2")
        float32 = tj.CTranslate2Model(folder, compute_type="float32")
        int8 = tj.CTranslate2Model(folder, compute_type="int8")
        for beams in sorted({1, model.decode.beams}):
            print(f"{beams} beam(s)")
            ours = model.translate(sources, beams, args.prefix)
            report("ours", ours, ours)
            same, float32_bleu = report("CTranslate2, float32", float32.translate(sources, beams, args.prefix), ours)
            _, int8_bleu = report("CTranslate2, int8", int8.translate(sources, beams, args.prefix), ours)
            passed &= float32_bleu - int8_bleu < MOST_BLEU_LOST
            if beams == 1:
                passed &= same >= LEAST_SAME
                if Path(folder, "sentencepiece.model").exists():
                    lines = [args.prefix + source for source in sources]
                    report("the snippet, float32", without_our_package(folder, float32.translator, lines), ours)
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
