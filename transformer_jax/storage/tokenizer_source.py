"""Reading only the tokenizer of a MODEL, or a SentencePiece file."""

from pathlib import Path

from etils import epath

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.reading import read_json
from transformer_jax.storage import native
from transformer_jax.storage.model_io import split_step
from transformer_jax.tokenizers import pretrained
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.loading import load_pretrained_tokenizer, read_sentencepiece

# The classes that number the pieces of a bare SentencePiece model, for the folders that name none.
_USUAL_CLASSES = {
    "m2m_100": "M2M100Tokenizer",
    "mbart": "MBartTokenizer",
    "marian": "MarianTokenizer",
    "t5": "T5Tokenizer",
    "mt5": "T5Tokenizer",
}


def read_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `name` points to. No weights are read, so the model may be one that we cannot run."""
    if name.startswith("hf:"):
        from transformer_jax.storage.huggingface import hub

        return _of_huggingface(epath.Path(hub.download_tokenizer(name.removeprefix("hf:"))), is_download=True)

    path = files.absolute(split_step(name)[0])
    if (path / native.DESCRIPTION).exists():
        return native.read_tokenizer(path, native.read_description(path))
    if path.is_dir():
        return _of_huggingface(path, is_download=False)
    if not path.exists():
        raise InputError("there is no such file or folder. Give a MODEL, such as hf:NAME, or a SentencePiece file")
    if path.name in (pretrained.PIPELINE, pretrained.WORD_PIECES):  # files beside it name its special tokens
        return _of_huggingface(path.parent, is_download=False)
    return read_sentencepiece(path, Conventions())


def _of_huggingface(folder: epath.Path, is_download: bool) -> Tokenizer:
    from transformer_jax.storage import huggingface
    from transformer_jax.storage.huggingface import folder_layout, peft_config

    has_own = any((folder / name).exists() for name in pretrained.FILES if name not in pretrained.OPTIONAL_FILES)
    if not has_own and (folder / huggingface.ADAPTER_CONFIG).exists():
        settings = peft_config.read_peft_config(Path(folder) / huggingface.ADAPTER_CONFIG)
        if settings.base:
            return read_tokenizer(settings.base_name(is_download))

    def read(name: str) -> dict:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read(folder_layout.CONFIG)
    is_our_translator = folder_layout.DECODE_KEY in config and (folder / pretrained.MARIAN_FILES[1]).exists()
    if is_our_translator and (folder / pretrained.PIPELINE).exists():
        return read_sentencepiece(folder / pretrained.MARIAN_FILES[1], Conventions())

    end_ids = (config | read(folder_layout.GENERATION_CONFIG)).get("eos_token_id")
    generation = {} if end_ids is None else {"eos_token_id": end_ids}
    class_name = config.get("tokenizer_class") or _USUAL_CLASSES.get(config.get("model_type", ""), "")
    return load_pretrained_tokenizer(folder, Conventions(generation=generation, config={"tokenizer_class": class_name}))
