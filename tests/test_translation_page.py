"""The commands of docs/translation.md, on a generated corpus."""

import os
import random
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from transformer_jax.data import demo

PAIRS = 6000
MISALIGNED = 300
# The page's `tiny` is cut down to the size of the demo, which learns this grammar in seconds.
PRELUDE = f"""
python() {{ "{sys.executable}" "$@"; }}
transformer-jax() {{
    if [[ $3 == tiny ]]; then
        set -- "$@" --config.model.{{width=64,ff_width=128,encoder_layers=2,vocab_size=1000,dropout=0}} \
            --config.train.{{epochs=3,batch_tokens=1024}}
    fi
    python -m transformer_jax "$@"
}}
"""


def write(folder, name, pairs):
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / f"{name}.{language}").write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def in_house_style(pairs):
    return [(source, target.replace(", weil ", ", da ").replace("kauft", "erwirbt")) for source, target in pairs]


@pytest.mark.slow
def test_the_page_goes_from_two_files_to_deployment(tmp_path):
    pairs = demo.pairs("train")
    rng = random.Random(0)
    misaligned = [(source, rng.choice(pairs)[1]) for source, _ in pairs[:MISALIGNED]]
    write(tmp_path, "raw", rng.sample([*misaligned, *pairs[MISALIGNED:PAIRS]], PAIRS))
    write(tmp_path, "domain", in_house_style(pairs[PAIRS : PAIRS + 500]))
    write(tmp_path, "test", in_house_style(demo.pairs("test")[:200]))

    page = (ROOT / "docs" / "translation.md").read_text(encoding="utf-8")
    script = PRELUDE + "".join(re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr

    def lines(name):
        return (tmp_path / name).read_text(encoding="utf-8").splitlines()

    kept = set(zip(lines("clean.en"), lines("clean.de"), strict=True))
    assert len(kept) > 0.8 * PAIRS and len(kept.intersection(misaligned)) < 0.1 * MISALIGNED
    assert lines("test.out") == lines("adapted.de")
    general, adapted = map(float, re.findall(r"^perplexity +(\S+)", done.stdout, re.MULTILINE))
    assert adapted < general
    evaluated = re.findall(r"^chrf +(\S+)  nrefs", done.stdout, re.MULTILINE)
    assert float(evaluated[1]) > float(evaluated[0])
    for name, chrf in zip(["general.de", "adapted.de"], evaluated, strict=True):
        [compared] = re.findall(rf"^{name} .* (\S+) +\S+ ± \S+ +[-\d. *]+$", done.stdout, re.MULTILINE)
        assert float(compared) == pytest.approx(float(chrf), abs=0.01)
    assert "It will export with --format native or ctranslate2." in done.stderr
    assert done.stdout.splitlines()[-1].startswith("Das Mädchen ")
