"""Corpora of many files: their keys, their compression, their digests, and buckets."""

import bz2
import dataclasses
import gzip
import hashlib
import json
import logging
import lzma
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from transformer_jax.compressed import zstd
from transformer_jax.data import digests
from transformer_jax.data.corpus import Corpus, Example, open_corpus
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.data.guess import corpus as guessing
from transformer_jax.errors import InputError

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def documents(name, **options):
    return open_corpus(str(name), DOCUMENTS_OR_PROMPTS, **options)


def texts(corpus):
    return [text for example in corpus.read() for text in example.texts]


def keys(corpus):
    return [shard.key for shard in corpus.shards]


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def noise(count):
    """Documents that do not compress."""
    rng = np.random.default_rng(0)
    return [rng.bytes(500).hex() for _ in range(count)]


# Keys.


def test_a_key_follows_the_content_and_how_it_is_read_and_nothing_else(tmp_path):
    def pairs(pattern, columns=""):
        return open_corpus(f"{tmp_path}/{pattern}", TRANSLATION_PAIRS, columns)

    (tmp_path / "b.jsonl").write_bytes(json_lines({"en": "Two.", "de": "Zwei."}))
    (tmp_path / "c.tsv").write_text("en\tde\nThree.\tDrei.\n")
    before = keys(pairs("*"))
    (tmp_path / "a.jsonl").write_bytes(json_lines({"id": 1, "en": "One.", "de": "Eins."}))
    (tmp_path / "c.tsv").rename(tmp_path / "d.tsv")
    corpus = pairs("*")
    assert keys(corpus)[1:] == before
    assert [texts(shard) for shard in corpus.shards] == [["One.", "Eins."], ["Two.", "Zwei."], ["Three.", "Drei."]]

    prefixed = corpus.with_prefix("<2de> ")
    assert texts(pickle.loads(pickle.dumps(prefixed.shards[1]))) == ["<2de> Two.", "Zwei."]
    variants = [corpus, pairs("*", "de,en"), prefixed, corpus.with_prefix("<2DE> ")]
    assert len({key for variant in variants for key in keys(variant)}) == 12
    assert len({variant.fingerprint for variant in variants}) == 4

    (tmp_path / "d.tsv").write_text("en\tde\nThree!\tDrei!\n")
    assert [old == new for old, new in zip(keys(corpus), keys(pairs("*")), strict=True)] == [True, True, False]


def test_a_corpus_with_other_examples_does_not_keep_its_shards(tmp_path):
    (tmp_path / "a.txt").write_text("Old.")
    corpus = documents(tmp_path / "a.txt")
    assert len(corpus.shards) == 1
    changed = dataclasses.replace(corpus, read=lambda: iter([Example(["New."], "memory", 1)]))
    assert texts(changed.shards[0]) == ["New."]
    assert keys(changed) == keys(Corpus("other", changed.read)) != keys(corpus)


# Compression.


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(tmp_path, extension):
    compress = COMPRESSORS[extension]
    written = noise(400)
    first, second = (compress(json_lines(*({"text": text} for text in part))) for part in (written[:5], written[5:]))
    path = tmp_path / f"a.jsonl.{extension}"
    path.write_bytes(first + second)  # as `cat` and parallel compressors leave it
    assert texts(documents(path, columns="text")) == written

    for damaged in first + second[:-9], first + b"?" + second[1:], b'{"text": "Not compressed."}\n':
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"^cannot read {path}: it is cut short, damaged"):
            texts(documents(path, columns="text"))


def test_compressed_aligned_files_bind_their_languages(tmp_path):
    (tmp_path / "a.en.xz").write_bytes(lzma.compress(b"One.\n"))
    (tmp_path / "a.de.zst").write_bytes(zstd.compress(b"Eins.\n"))
    corpus = open_corpus(f"{tmp_path}/a.en.xz,{tmp_path}/a.de.zst", TRANSLATION_PAIRS)
    assert (texts(corpus), corpus.columns) == (["One.", "Eins."], "en,de")


def test_zstd_with_a_long_window_is_read(tmp_path):
    with zstd.open(tmp_path / "a.txt.zst", "wb", options={zstd.CompressionParameter.window_log: 28}) as file:
        file.write(b"Far back.\n")
    assert texts(documents(tmp_path / "a.txt.zst")) == ["Far back.\n"]


# Many files.


def test_many_shards_are_guessed_from_a_few_and_stored_and_logged_once(tmp_path, monkeypatch, caplog):
    for i in range(100):
        (tmp_path / f"{i:03}.jsonl").write_bytes(json_lines({"text": f"Text {i}.", f"score{i}": 1}))
    guessed = []
    guess = guessing.guess_table_layout
    monkeypatch.setattr(guessing, "guess_table_layout", lambda *args: guessed.append(args) or guess(*args))
    with caplog.at_level(logging.INFO, "transformer_jax"):
        corpus = documents(tmp_path / "*.jsonl")
    assert len(guessed) == guessing.SAMPLED_FILES
    assert len(caplog.records) == len(corpus.stored_layout()["files"]) == 1
    assert texts(corpus) == [f"Text {i}." for i in range(100)]
    assert keys(corpus)[:10] == keys(documents(tmp_path / "00*.jsonl"))

    (tmp_path / "001.jsonl").write_bytes(json_lines({"body": "Outside the sample."}))
    with pytest.raises(InputError, match=r"001\.jsonl, line 1: the field 'text' is missing"):
        texts(documents(tmp_path / "*.jsonl"))


def test_a_part_of_a_prompt_in_one_of_many_shards_is_not_lost(tmp_path):
    for i in range(40):
        extra = {"input": "This."} if i == 1 else {}
        (tmp_path / f"{i:02}.jsonl").write_bytes(json_lines({"instruction": "Say it.", "output": "It."} | extra))
    assert texts(documents(tmp_path / "*.jsonl"))[2] == "Say it.\n\nThis."


def test_a_large_files_digest_is_remembered_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hashed = []
    sha256 = digests._sha256
    monkeypatch.setattr(digests, "_sha256", lambda file: hashed.append(file) or sha256(file))
    path = tmp_path / "a.txt"

    def times_hashed():
        hashed.clear()
        assert digests.file_digests([path]) == {path: hashlib.sha256(path.read_bytes()).digest()}
        return len(hashed)

    path.write_bytes(b"a" * digests.REMEMBERED_BYTES)
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 3600)
    assert [times_hashed(), times_hashed()] == [1, 1]  # it may still be changing
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    assert [times_hashed(), times_hashed()] == [1, 0]

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"b" * digests.REMEMBERED_BYTES)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [times_hashed(), times_hashed()] == [1, 0]


# Buckets.


def test_a_corpus_in_a_bucket_is_read_as_on_a_disk(bucket):
    for name, content in {
        "a [1].en": "One.",
        "a [1].de": "Eins.",
        "b.en": "Two.",
        "b.de": "Zwei.",
        "._b.en": "?",
    }.items():
        bucket.put(f"pairs/{name}", content.encode())
    folder = f"{bucket.url}/pairs"
    assert texts(open_corpus(f"{folder}/*.en,{folder}/*.de", TRANSLATION_PAIRS)) == ["One.", "Eins.", "Two.", "Zwei."]
    assert texts(documents(f"{folder}/a [1].en")) == ["One.\n"]
    assert texts(documents(f"text:{folder}/[b].de")) == ["Zwei.\n"]
    for name, message in {
        folder: "this is a folder",
        f"{folder}/b.en,{folder}/c.de": f"^{folder}/c.de: no such file",
        "gs://nowhere/*.txt": "no bucket named nowhere",
        "s3://elsewhere/*.txt": "only local paths and gs://",
    }.items():
        with pytest.raises(InputError, match=message):
            open_corpus(name, TRANSLATION_PAIRS)

    corpus = documents(f"{folder}/b.en")
    bucket.put("pairs/b.en", b"Six.")
    with pytest.raises(InputError, match=f"^{folder}/b.en has changed since"):
        texts(corpus)
    del bucket.objects["pairs/b.en"]
    with pytest.raises(InputError, match=f"^cannot read {folder}/b.en"):
        texts(corpus)


@pytest.mark.slow
def test_a_bucket_is_opened_again_without_a_download_and_read_only_where_needed(bucket):
    def downloaded():
        size = sum(size for _, size in bucket.downloads)
        bucket.downloads.clear()
        return size

    written = noise(3000)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": ["Short."] * 3000, "html": written}), sink, row_group_size=300)
    bucket.put("a.parquet", sink.getvalue().to_pybytes())
    bucket.put("b.jsonl.zst", zstd.compress(json_lines(*({"text": text} for text in written))))
    first = documents(f"{bucket.url}/*", columns="text")
    downloaded()

    again = documents(first.absolute_name, columns="text", stored=first.stored_layout())
    assert (again.fingerprint, keys(again), downloaded()) == (first.fingerprint, keys(first), 0)
    assert texts(again.shards[0]) == ["Short."] * 3000
    assert downloaded() < len(bucket.get("a.parquet")) / 10
    assert texts(again.shards[1]) == written
    assert downloaded() == len(bucket.get("b.jsonl.zst"))

    bucket.put("b.jsonl.zst", zstd.compress(json_lines({"text": "Other."})))
    changed = documents(first.absolute_name, columns="text")
    assert changed.fingerprint != first.fingerprint
    assert [old == new for old, new in zip(keys(first), keys(changed), strict=True)] == [True, False]
