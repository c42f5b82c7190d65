"""`data.tokenizer`: a new model with the tokenizer of another, or of a SentencePiece file."""

import shutil

import pytest
import sentencepiece

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    MODERN,
    ROOT,
    assert_refused,
    random_params,
    small_config,
    train_arguments,
    write_corpus,
)
from tests.tokenizers.test_vocabulary import LINES, exported_ids
from transformer_jax.config.schema import Config, DataConfig
from transformer_jax.data import demo
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.errors import InputError
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.storage.tokenizer_source import read_tokenizer
from transformer_jax.tasks import task_for
from transformer_jax.training import vocabulary
from transformer_jax.training.corpora import Corpora

GOLDEN = ROOT / "tests" / "golden"
RUN = FIXTURES / "format2" / "run"
TEXTS = ["The dog sees a cat.", " the  ﬁsh, 12 ", "a 猫猫 b"]
EXPORTABLE = {
    "encoder-decoder": {},
    "decoder": MODERN | {"scale_embeddings": False},
    "encoder": {
        "positions": "learned",
        "activation": "gelu",
        "scale_embeddings": False,
        "embedding_norm": True,
        "token_types": 2,
        "head": "transform",
        "output_bias": True,
    },
}


def sentencepiece_file(folder, **options):
    """One that SentencePiece makes with its own defaults: unigram, NFKC, and no bytes."""
    with (folder / "mine.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES),
            model_writer=file,
            vocab_size=80,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
    return folder / "mine.model"


def new_model(source, kind, symbols=None):
    """A model with random weights, and the tokenizer and config that a new run would get."""
    data = DataConfig(tokenizer=str(source), symbols=symbols)
    config = Config(model=small_config(kind=kind, **EXPORTABLE[kind]), data=data)
    corpus = Corpus("pairs", lambda: (Example(pair, "pairs", 1) for pair in demo.pairs("val")[:20]))
    corpora = Corpora(corpus, corpus, mixture=[], validation_sets=[], absolute_names={}, layouts={})
    tokenizer = vocabulary.new_tokenizer(config, corpora, chosen=())
    model = vocabulary.with_vocabulary(config, tokenizer, chosen=()).model
    return SavedModel(model, random_params(model), tokenizer)


def inputs_of(saved):
    return [prompt.tokens for prompt in task_for(saved.config, saved.tokenizer).prompts(TEXTS, str)]


def test_no_weights_are_needed(tmp_path):
    for source in RUN, GOLDEN / "gpt2":
        copy = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.safetensors", "check*"))
        assert new_model(copy, "decoder").tokenizer.encode(TEXTS) == load_model(source).tokenizer.encode(TEXTS)
    assert read_tokenizer(f"{RUN}@2").encode(TEXTS) == load_model(RUN).tokenizer.encode(TEXTS)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_a_sentencepiece_file_gives_its_own_ids_here_and_in_an_export(tmp_path, model_type):
    path = sentencepiece_file(tmp_path, model_type=model_type, user_defined_symbols=["12"])
    tokenizer = new_model(path, "decoder", symbols="12").tokenizer
    expected = sentencepiece.SentencePieceProcessor(str(path)).encode(TEXTS)
    assert tokenizer.encode(TEXTS) == expected
    assert exported_ids(tokenizer, TEXTS) == expected
    assert tokenizer.lacks("猫") and not tokenizer.lacks("a")


def test_what_a_tokenizer_lacks_is_refused_by_name(tmp_path):
    endless = sentencepiece_file(tmp_path, model_type="bpe", normalization_rule_name="identity", eos_id=-1)
    with pytest.raises(InputError, match=r"data.tokenizer=.*mine.model: it has no end token"):
        new_model(endless, "decoder")
    with pytest.raises(InputError, match=r"data.tokenizer=.*gpt2: .* mask token"):
        new_model(GOLDEN / "gpt2", "encoder")
    with pytest.raises(InputError, match=r"data.symbols cannot add <formal>"):
        new_model(RUN, "decoder", symbols="<formal>")
    with pytest.raises(InputError, match="no such file or folder"):
        new_model(tmp_path / "nothing", "decoder")


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPORTABLE)
@pytest.mark.parametrize("source", ["file", "gpt2", "llama3", "qwen2", "bert", "bart", "t5", "mt5", "marian"])
def test_any_kind_of_model_exports_with_it(tmp_path, source, kind):
    path = sentencepiece_file(tmp_path, control_symbols=["<mask>"]) if source == "file" else GOLDEN / source
    original = read_tokenizer(str(path))
    if kind == "encoder" and original.mask_id is None:
        with pytest.raises(InputError, match="mask token"):
            new_model(path, kind)
        return
    saved = new_model(path, kind)
    assert saved.tokenizer.encode(TEXTS) == original.encode(TEXTS)
    for form in "native", "huggingface":
        export_model(saved, tmp_path / form, form)
        loaded = load_model(tmp_path / form)
        assert inputs_of(loaded) == inputs_of(saved)
        assert loaded.tokenizer.end_ids == saved.tokenizer.end_ids


@pytest.mark.slow
def test_a_run_keeps_its_copy_and_resumes_without_the_original(command, tmp_path):
    source = shutil.copytree(GOLDEN / "llama3", tmp_path / "source")
    expected = load_model(source).tokenizer
    arguments = train_arguments(write_corpus(tmp_path), tmp_path / "run", data_tokenizer=source, train_steps=2)
    assert_refused(command(*arguments, "--config.model.vocab_size=500"), "data.tokenizer decides the size")
    assert command(*arguments)[0] == 0
    shutil.rmtree(source)
    assert command(*arguments[:-1], "--config.train.steps=3")[0] == 0
    assert_refused(command(*arguments, f"--config.data.tokenizer={RUN}"), "a different run", "data.tokenizer")
    model = tj.load(tmp_path / "run")
    assert model.config.vocab_size == expected.vocab_size
    assert model.tokenizer.encode(TEXTS) == expected.encode(TEXTS)


@pytest.mark.slow
def test_a_run_with_symbols_resumes(command, tmp_path):
    arguments = train_arguments(write_corpus(tmp_path), tmp_path / "run", data_symbols="<a>,<b>", train_steps=2)
    assert command(*arguments)[0] == 0
    assert command(*arguments[:-1], "--config.train.steps=3")[0] == 0
    assert {"<a>", "<b>"} <= tj.load(tmp_path / "run").tokenizer.symbols.keys()
