import importlib.util
import shutil
from pathlib import Path

import pytest

from tests.support import assert_refused, contents, finish, free_port, metrics, start, train_arguments
from transformer_jax.data import demo
from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import TRANSLATION_PAIRS
from transformer_jax.errors import InputError

TFRECORD_DATASET = Path(__file__).parents[1] / "fixtures" / "tfrecord"  # three pairs, as TensorFlow wrote them


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    return tmp_path / "tfds"


def prepare(data_dir, file_format, shards=None, version="1.0.0", nested=False):
    """Writes the demo's validation pairs as the dataset `grammar`, with WMT's features or with nested ones."""
    import tensorflow_datasets as tfds

    features = tfds.features.Translation(languages=("de", "en"))
    rows = [{"en": en, "de": de} for en, de in demo.pairs("val")]
    if nested:
        text = tfds.features.Text()
        features = tfds.features.FeaturesDict(
            {"question": {"text": text}, "answer": {"text": text}, "tags": tfds.features.Sequence(text), "url": text}
        )
        rows = [{"question": {"text": r["en"]}, "answer": {"text": r["de"]}, "tags": ["a"], "url": "a/b"} for r in rows]

    with tfds.core.registered.skip_registration():

        class Grammar(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version(version)

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=features)

            def _split_generators(self, _):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return enumerate(rows)

    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    Grammar(data_dir=data_dir, file_format=file_format).download_and_prepare(download_config=config)


@pytest.mark.parametrize("file_format", ["parquet", "array_record"])
def test_a_slice_gives_its_rows_and_no_others(data_dir, file_format):
    def read(split, **options):
        return [e.texts for e in open_corpus(f"tfds:grammar:{split}", TRANSLATION_PAIRS, "en,de", **options).read()]

    prepare(data_dir, file_format, shards=3)
    whole = read("train")
    assert sorted(whole) == sorted(demo.pairs("val"))
    assert read("train[10:20]") == whole[10:20]
    assert read("train[5:-5]") == whole[5:-5]
    assert read("train[:2]+train[4:6]") == whole[:2] + whole[4:6]
    if file_format == "parquet":  # a stored run goes on with what it had
        assert read("train[5:-5]", legacy=True) == whole


def test_a_dataset_with_wmts_features_trains_without_tensorflow(data_dir, command, corpus, tmp_path):
    prepare(data_dir, "array_record")
    examples = open_corpus("tfds:grammar:train", TRANSLATION_PAIRS, "en,de").read()
    assert sorted(example.texts for example in examples) == sorted(demo.pairs("val"))
    with pytest.raises(InputError, match=r"tfds:grammar:test: .*test"):
        list(open_corpus("tfds:grammar:test", TRANSLATION_PAIRS).read())

    settings = {"data_train": "tfds:grammar:train", "data_columns": "en,de", "train_steps": 2}
    assert command(*train_arguments(corpus, tmp_path / "run", **settings))[0] == 0
    assert len(metrics(tmp_path / "run")) == 2


def pairs_of(name, columns="en,de"):
    return [example.texts for example in open_corpus(name, TRANSLATION_PAIRS, columns).read()]


def test_a_version_and_nested_features_can_be_named(data_dir):
    prepare(data_dir, "array_record", shards=2)
    prepare(data_dir, "array_record", shards=2, version="2.0.0", nested=True)
    pairs = pairs_of("tfds:grammar:1.*.*:train[3:]")
    assert len(pairs) == len(demo.pairs("val")) - 3
    assert pairs_of("tfds:grammar:train[3:]", "question/text,answer/text") == pairs
    with pytest.raises(InputError, match=r"among 'url', 'answer/text', 'question/text'$"):
        pairs_of("tfds:grammar:2.0.0:train")
    with pytest.raises(InputError, match="write tfds:NAME:SPLIT or tfds:NAME:VERSION:SPLIT"):
        pairs_of("tfds:grammar:1.0.0")

    whole, rest = (open_corpus(f"tfds:grammar:1.0.0:train{rows}", TRANSLATION_PAIRS).shards for rows in ("", "[3:]"))
    assert [a.key == b.key for a, b in zip(whole, rest, strict=True)] == [False, True]


@pytest.mark.parametrize("file_format", ["parquet", "array_record"])
def test_a_file_that_is_cut_short_or_missing_is_named(data_dir, file_format):
    prepare(data_dir, file_format, shards=2)
    [path] = data_dir.glob("grammar/1.0.0/*-00001-of-00002")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=f"^cannot read {path}: it is cut short"):
        pairs_of("tfds:grammar:train")
    path.unlink()
    with pytest.raises(InputError, match=f"{path} is missing"):
        pairs_of("tfds:grammar:train")


def test_a_tfrecord_copy_is_read_without_tensorflow(data_dir):
    shutil.copytree(TFRECORD_DATASET, data_dir)
    assert sorted(pairs_of("tfds:greetings:train")) == [["Goodbye.", "Tschüss."], ["Hello.", "Hallo."], ["No.", "Nö."]]
    assert pairs_of("tfds:greetings:train[1:2]") == pairs_of("tfds:greetings:train")[1:2]
    [path] = data_dir.glob("*/*/*.tfrecord-*")
    content = path.read_bytes()
    for damaged in content[:-1], content[:5], content.replace(b"Hallo", b"Hullo"), b"\xff" + content[1:]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"^cannot read {path}: it is cut short, damaged.*row \\d"):
            pairs_of("tfds:greetings:train")


@pytest.mark.slow
def test_a_dataset_in_a_bucket_is_read(data_dir, bucket, monkeypatch):
    prepare(data_dir, "array_record", shards=2)
    expected = pairs_of("tfds:grammar:train")
    for path in data_dir.glob("grammar/1.0.0/*"):
        bucket.put(f"sets/{path.relative_to(data_dir)}", path.read_bytes())
    shutil.rmtree(data_dir)
    monkeypatch.setenv("TFDS_DATA_DIR", f"{bucket.url}/sets")
    assert pairs_of("tfds:grammar:train") == expected


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["wmt16_translate/de-en", "wmt19_translate/de-en:1.0.0", "c4/en"])
def test_the_large_datasets_are_found_by_name(data_dir, monkeypatch, dataset):
    import tensorflow_datasets as tfds

    def stop_before_the_download(builder, **options):
        raise OSError(f"{builder.info.full_name} would be downloaded")

    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", stop_before_the_download)
    monkeypatch.setattr("transformer_jax.data.tfds._has_tensorflow", lambda: True)
    with pytest.raises(InputError, match=f"{dataset.partition(':')[0]}/[\\d.]+ would be downloaded"):
        pairs_of(f"tfds:{dataset}:train")
    with pytest.raises(InputError, match="knows no dataset of that name"):
        pairs_of("tfds:wmt99_translate/de-en:train")


@pytest.mark.slow
def test_hosts_with_folders_of_their_own_get_the_first_hosts_dataset(data_dir, corpus, tmp_path, monkeypatch):
    prepare(data_dir, "array_record", shards=2)  # no other process knows how to prepare it
    settings = {"data_train": "tfds:grammar:train", "data_columns": "en,de", "train_steps": 2}
    arguments = [*train_arguments(corpus, tmp_path / "run", **settings), "--num-processes=2"]
    arguments.append(f"--coordinator=127.0.0.1:{free_port()}")
    processes = []
    for index, folder in enumerate([data_dir, tmp_path / "other"]):
        monkeypatch.setenv("TFDS_DATA_DIR", str(folder))
        processes.append(start(*arguments, f"--process-id={index}"))
    for process in processes:
        finish(process)
    assert len(metrics(tmp_path / "run")) == 2
    original, copy = (contents(folder / "grammar") for folder in (data_dir, tmp_path / "other"))
    assert {path.relative_to(tmp_path / "other"): content for path, content in copy.items()} == {
        path.relative_to(data_dir): content for path, content in original.items()
    }


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="this would download WMT14")
def test_preparing_wmt_names_the_extra(data_dir, command, tmp_path):
    assert_refused(command("train", "--config", "base", "--workdir", tmp_path / "run"), "TensorFlow", "[wmt]")
