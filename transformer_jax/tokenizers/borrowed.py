"""Another model's tokenizer, made ready for a new model: the same ids for the same text, and nothing of the model."""

import json
from typing import Any, NamedTuple

from transformer_jax.errors import InputError
from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.pretrained import OLD_SETTINGS, PIPELINE, SETTINGS, PretrainedTokenizer, Template
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer
from transformer_jax.tokenizers.trained import SentencePieceTokenizer


class Framing(NamedTuple):
    """The special tokens that a kind of model needs around its input."""

    needs_start: bool  # if not, a text has a start token only where the tokenizer adds one of its own accord
    needs_end: bool


def borrow(tokenizer: Tokenizer, framing: Framing) -> Tokenizer:
    """The tokenizer without its model's decoding settings, and with files that mean the same beside any config.json."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        _check_sentencepiece(tokenizer)
        return SentencePieceTokenizer(tokenizer.model, Conventions(clean_sources=True))
    assert isinstance(tokenizer, PretrainedTokenizer)
    original = tokenizer.conventions or Conventions()
    files = tokenizer.own_files
    settings = tokenizer.settings | tokenizer.special_token_names
    settings["tokenizer_class"] = tokenizer.class_name
    settings.pop("model_max_length", None)

    if isinstance(tokenizer, PipelineTokenizer) and not tokenizer.languages:
        spec = tokenizer.amended_pipeline()
        files[PIPELINE] = _json_bytes(_with_framing(spec, tokenizer, framing))
        settings = _plain_settings(settings, tokenizer)

    files.pop(OLD_SETTINGS, None)
    files[SETTINGS] = _json_bytes({key: value for key, value in settings.items() if value != ""})
    has_other_ends = len(tokenizer.end_ids) > 1 and not framing.needs_end  # such as a chat model's end of turn
    end_ids = {"eos_token_id": list(tokenizer.end_ids)} if has_other_ends else {}
    conventions = Conventions(clean_sources=True, generation=end_ids, chat_templates=original.chat_templates)
    return type(tokenizer)(files, tokenizer.folder, conventions)


def _check_sentencepiece(tokenizer: SentencePieceTokenizer) -> None:
    if tokenizer.end_id < 0:
        raise InputError("it has no end token, which every model needs: train it with an eos_id other than -1")
    if tokenizer.model_type not in ("bpe", "unigram"):
        raise InputError(f"its model_type is {tokenizer.model_type}, and only bpe and unigram are supported")
    if tokenizer.proto.trainer_spec.treat_whitespace_as_suffix:
        raise InputError("it was trained with treat_whitespace_as_suffix, which is not supported")


def _with_framing(spec: pipelines.Spec, tokenizer: PipelineTokenizer, framing: Framing) -> pipelines.Spec:
    """The pipeline, with a post-processor that adds to a text what the new model is trained to see."""
    present = pipelines.template(spec) or Template([], [])
    before = [tokenizer.start_id] if framing.needs_start else present.before
    after = [tokenizer.end_id] if framing.needs_end else []
    spec = spec | {"padding": None, "truncation": None}
    if present != Template(before, after):
        start = (tokenizer.spelling(tokenizer.start_id), tokenizer.start_id)
        end = (tokenizer.spelling(tokenizer.end_id), tokenizer.end_id)
        spec["post_processor"] = pipelines.template_processor(start, end, bool(before), bool(after))
    return spec


def _plain_settings(settings: dict[str, Any], tokenizer: PipelineTokenizer) -> dict[str, Any]:
    """The settings with which transformers runs a tokenizer.json as it is."""
    # A class in transformers turns these into parts of the pipeline, which has them by now.
    applied = ("add_bos_token", "add_eos_token", "add_prefix_space", "auto_map")
    plain = {key: value for key, value in settings.items() if key not in applied}
    plain["tokenizer_class"] = "PreTrainedTokenizerFast"
    plain["eos_token"] = tokenizer.spelling(tokenizer.end_id)
    plain["model_input_names"] = ["input_ids", "attention_mask"]
    plain.setdefault("pad_token", plain["eos_token"])
    return plain


def _json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, ensure_ascii=False).encode()
