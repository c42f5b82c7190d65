import importlib.util

import pytest

from tests.support import assert_refused, metrics, train_arguments
from transformer_jax.data import demo
from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import TRANSLATION_PAIRS
from transformer_jax.errors import InputError


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    return tmp_path / "tfds"


def prepare(data_dir, file_format, shards=None):
    """Writes the demo's validation pairs as the dataset `grammar`, with WMT's features."""
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():

        class Grammar(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.Translation(languages=("de", "en")))

            def _split_generators(self, _):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return ((i, {"en": en, "de": de}) for i, (en, de) in enumerate(demo.pairs("val")))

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


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="this would download WMT14")
def test_preparing_wmt_names_the_extra(data_dir, command, tmp_path):
    assert_refused(command("train", "--config", "base", "--workdir", tmp_path / "run"), "TensorFlow", "[wmt]")
