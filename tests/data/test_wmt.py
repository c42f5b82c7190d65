"""`base` gets its data as the manual says: by the `wmt` extra and TFDS's own WMT14 builder, from small archives."""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import metrics
from transformer_jax.data import demo

CHECKOUT = Path(__file__).parents[2]
UV = shutil.which(f"{CHECKOUT}/.tools/bin/uv") or shutil.which("uv")
TRAINING_ARCHIVES = {
    "training-parallel-europarl-v7.tgz": "training/europarl-v7.de-en",
    "training-parallel-commoncrawl.tgz": "commoncrawl.de-en",
    "training-parallel-nc-v9.tgz": "training/news-commentary-v9.de-en",
}
PAIRS_PER_ARCHIVE = 100
VALIDATION_PAIRS = 4


def aligned(stem, pairs):
    return {f"{stem}.{code}": "".join(pair[side] + "\n" for pair in pairs) for side, code in enumerate(("en", "de"))}


def write_archives(folder):
    """WMT14's archives for German, with the demo's sentences in them."""
    pairs = demo.pairs("test")
    archives = {
        name: aligned(stem, pairs[index * PAIRS_PER_ARCHIVE :][:PAIRS_PER_ARCHIVE])
        for index, (name, stem) in enumerate(TRAINING_ARCHIVES.items())
    }
    archives["dev.tgz"] = aligned("dev/newstest2013", demo.pairs("val")[:VALIDATION_PAIRS]) | {
        "dev/newstest2014-deen-src.de.sgm": '<seg id="1">Das Buch.</seg>\n',
        "dev/newstest2014-deen-ref.en.sgm": '<seg id="1">The book.</seg>\n',
    }
    folder.mkdir(parents=True)
    for name, members in archives.items():
        with tarfile.open(folder / name, "w:gz") as archive:
            for member_name, text in members.items():
                member = tarfile.TarInfo(member_name)
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))


def list_our_checksums(environment, archives):
    """Makes this environment's TFDS expect the small archives. It checks them, and would refuse them."""
    [listing] = environment.glob("lib/*/site-packages/tensorflow_datasets/url_checksums/wmt14_translate.txt")
    lines = []
    for line in listing.read_text().splitlines():
        url, _, _, name = line.split("\t")
        if (archives / name).exists():
            content = (archives / name).read_bytes()
            lines.append(f"{url}\t{len(content)}\t{hashlib.sha256(content).hexdigest()}\t{name}\n")
    assert len(lines) == len(list(archives.iterdir()))
    for other in listing.parent.glob("*.txt"):  # other years list the same archives
        other.unlink()
    listing.write_text("".join(lines))


@pytest.mark.slow
@pytest.mark.skipif(not UV, reason="needs uv, which `make` installs")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="TensorFlow has no release for this Python")
def test_base_prepares_wmt14_and_trains_in_a_fresh_environment(tmp_path):
    environment = tmp_path / "env"
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", environment, f"{CHECKOUT}[wmt]"], check=True)
    assert_base_trains(environment, tmp_path)


def assert_base_trains(environment, tmp_path):
    """In an environment that has the package and its `wmt` extra, and whose files may be changed."""
    archives = tmp_path / "tfds/downloads/manual"  # where TFDS looks before it downloads
    write_archives(archives)
    list_our_checksums(environment, archives)

    variables = {
        name: value for name, value in os.environ.items() if not name.lower().endswith(("proxy", "pythonpath"))
    }
    variables["TFDS_DATA_DIR"] = str(tmp_path / "tfds")
    variables["http_proxy"] = variables["https_proxy"] = "none://no-download"  # a scheme that is refused unopened
    settings = ["train.steps=2", "train.log_every=1", "train.batch_tokens=128", "train.average=1"]
    settings += ["train.bleu_sentences=0", "model.encoder_layers=1", "model.decoder_layers=1"]
    command = [environment / "bin/transformer-jax", "train", "--config", "base", "--workdir", tmp_path / "run"]
    command += [f"--config.{setting}" for setting in settings]
    result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "reading 'en' as the source and 'de' as the target" in result.stderr
    assert f"{len(TRAINING_ARCHIVES) * PAIRS_PER_ARCHIVE} pairs" in result.stderr
    assert result.stdout == ""
    assert [step for step, _ in metrics(tmp_path / "run")] == [1, 2]
    assert len(metrics(tmp_path / "run", "val_loss")) == 1
