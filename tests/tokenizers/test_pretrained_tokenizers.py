import json
import shutil
from pathlib import Path

import pytest
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.loading import load_pretrained_tokenizer

GOLDEN = Path(__file__).parents[1] / "golden"
KINDS = ["gpt2", "llama-long", "bert", "marian", "t5"]


def load(folder):
    return load_pretrained_tokenizer(epath.Path(GOLDEN / folder))


def copied(name, tmp_path):
    return shutil.copytree(GOLDEN / name, tmp_path / name)


def roles(tokenizer):
    names = ("vocab_size", "start_id", "end_id", "mask_id", "special_ids", "prompts_need_start")
    return {name: getattr(tokenizer, name) for name in names}


@pytest.mark.parametrize("name", KINDS)
def test_ids_and_text_are_those_of_transformers_also_when_restored_from_its_files(name, tmp_path):
    expected, original = json.loads((GOLDEN / name / "tokens.json").read_text()), load(name)
    assert not original.files().keys() & {"config.json", "model.json", "params.safetensors", "sentencepiece.model"}
    for file, content in original.files().items():
        (tmp_path / file).write_bytes(content)
    assert roles(load(tmp_path)) == roles(original)
    for tokenizer in (original, load(tmp_path)):
        assert tokenizer.encode(expected["texts"]) == expected["ids"]
        assert tokenizer.encode_targets(expected["texts"]) == expected["target_ids"]
        assert tokenizer.decode(expected["ids"]) == expected["decoded"]
        assert tokenizer.encode([]) == tokenizer.decode([]) == []


@pytest.mark.parametrize(
    ("name", "start", "end", "special"),
    [
        ("gpt2", "<|endoftext|>", "<|endoftext|>", {"<|endoftext|>"}),
        ("llama-long", "<s>", "</s>", {"<s>", "</s>"}),
        ("bert", "[CLS]", "[SEP]", {"[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"}),
        ("marian", "</s>", "</s>", {"</s>", "<unk>", "<pad>"}),
        ("t5", "</s>", "</s>", {"</s>", "<unk>", "<pad>", "<extra_id_0>"}),
    ],
)
def test_special_tokens_are_known_but_never_read_from_text_nor_written_to_it(name, start, end, special):
    tokenizer = load(name)
    assert tokenizer.pieces([tokenizer.start_id, tokenizer.end_id]) == [start, end]
    assert set(tokenizer.pieces(sorted(tokenizer.special_ids))) == special
    found = tokenizer.special_ids.intersection(*tokenizer.encode([f"a {' '.join(special)} cat{end}"]))
    assert set(tokenizer.pieces(sorted(found))) <= {"<unk>", "[UNK]"}  # from characters that it lacks
    [ids] = tokenizer.encode(["the cat"])
    assert tokenizer.decode([[*tokenizer.special_ids, *ids, tokenizer.vocab_size]]) == ["the cat"]


def test_prompts_get_a_start_token_only_where_transformers_adds_one():
    assert load("llama-long").prompts_need_start
    assert not load("gpt2").prompts_need_start


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_older_folders_name_no_special_tokens(name, tmp_path):
    folder = copied(name, tmp_path)
    (folder / "tokenizer_config.json").unlink()
    assert roles(load(folder)) == roles(load(name))


def test_special_tokens_may_be_objects_in_the_older_map(tmp_path):
    folder = copied("llama-long", tmp_path)
    (folder / "tokenizer_config.json").unlink()
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}')
    assert roles(load(folder)) == roles(load("llama-long"))


def test_stored_truncation_and_padding_are_not_applied(tmp_path):
    path = copied("bert", tmp_path) / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 40}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation, "padding": padding}))
    assert load(path.parent).encode(["the cat sat on the mat"]) == load("bert").encode(["the cat sat on the mat"])


def test_byte_level_pieces_are_readable():
    tokenizer = load("gpt2")
    assert "".join(tokenizer.pieces(*tokenizer.encode(["the cat sat"]))) == "the▁cat▁sat"


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no tokenizer: it needs tokenizer\.json"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("gpt2", "tokenizer.json", b'{"model', "is damaged"),
        ("gpt2", "tokenizer.json", b'{"added_tokens": [], "model": {"vocab": 3}}', "is damaged"),
        ("gpt2", "tokenizer_config.json", b"[]", "is damaged"),
        ("gpt2", "tokenizer_config.json", b'{"eos_token": "<absent>"}', "eos_token"),
        ("marian", "source.spm", b"\xff\xff", "is damaged"),
        ("marian", "source.spm", b"", "is damaged"),
        ("marian", "target.spm", None, "cannot read"),
        ("marian", "vocab.json", b"{}", "is damaged"),
        ("marian", "tokenizer_config.json", b'{"separate_vocabs": true}', "separate_vocabs is not supported"),
    ],
)
def test_a_bad_file_is_named(name, file, content, message, tmp_path):
    path = copied(name, tmp_path) / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        load(path.parent)
    assert str(path) in str(error.value)
