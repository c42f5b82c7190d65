"""What the families of encoder-decoders share: a start token for the decoder, beam search, languages and cleaning."""

import dataclasses
import json

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.storage.huggingface import search_settings, source_cleaning
from transformer_jax.storage.huggingface.families.family import Family, Json
from transformer_jax.storage.huggingface.folder_layout import json_bytes
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.direction import trained_direction
from transformer_jax.tokenizers.pretrained import FAIRSEQ_MODEL, MARIAN_FILES, PIPELINE, SETTINGS, T5_MODEL

_ADD_CLEANING = {  # by the name of a file that cuts sources
    PIPELINE: source_cleaning.add_to_pipeline,
    **dict.fromkeys((MARIAN_FILES[0], FAIRSEQ_MODEL, T5_MODEL), source_cleaning.add_to_sentencepiece),
}


class EncoderDecoderFamily(Family):
    kind = "encoder-decoder"
    is_causal = None
    marks_text_start = False
    marks_text_end = True

    def required_changes(self, config: ModelConfig) -> Json:
        """transformers starts the decoder from a token."""
        return {"start_token": 0} if config.start_token == ZERO_VECTOR else {}

    def unapplied_generation(self, generation: Json) -> Json:
        if search_settings.is_tuned_for_transformers(generation):
            return {"do_sample": False, "renormalize_logits": False}
        return {"do_sample": False}

    def apply_generation(
        self, generation: Json, config: ModelConfig, decode: DecodeConfig, is_our_export: bool
    ) -> tuple[ModelConfig, DecodeConfig]:
        decode = search_settings.imported(generation, decode, config.max_length, is_our_export)
        start_token = generation.get("decoder_start_token_id", config.start_token)
        return dataclasses.replace(config, start_token=start_token), decode

    def check_forced_token(self, token: int, tokenizer: Tokenizer) -> None:
        super().check_forced_token(token, tokenizer)
        if token in tokenizer.end_ids:
            raise ValueError(f"forced_bos_token_id={token} is an end token, so every translation would be empty")

    def special_token_ids(self, token_ids: Json, config: ModelConfig, tokenizer: Tokenizer) -> Json:
        language = trained_direction(tokenizer).start_token
        start_token = config.start_token if language is None else language
        return {"pad_token_id": config.start_token} | token_ids | {"decoder_start_token_id": start_token}

    def exported_generation(
        self, generation: Json, config: ModelConfig, tokenizer: Tokenizer, decode: DecodeConfig
    ) -> Json:
        exported = search_settings.exported(generation, decode, config.max_length)
        if (language := trained_direction(tokenizer).first_output) is not None:
            exported["forced_bos_token_id"] = language
        banned = self.banned_tokens(tokenizer) - {generation.get("forced_bos_token_id")}
        if tokenizer.languages and tokenizer.languages.target_place == "first_output":
            # A caller may force any language. transformers can force a bad word, but not a suppressed token.
            codes = sorted(tokenizer.languages.ids.values())
            banned -= set(codes)
            bad_words = generation.get("bad_words_ids", [])
            exported["bad_words_ids"] = bad_words + [[code] for code in codes if [code] not in bad_words]
        rows_without_token = range(tokenizer.vocab_size, config.vocab_size)
        exported.setdefault("suppress_tokens", sorted({*banned, *rows_without_token}))
        return exported

    def banned_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Export: the tokens that transformers should never generate."""
        return tokenizer.banned_ids

    def tokenizer_files(self, tokenizer: Tokenizer, config: ModelConfig) -> dict[str, bytes]:
        files = super().tokenizer_files(tokenizer, config)
        if source_cleaning.is_used_by(tokenizer):
            for name in files.keys() & _ADD_CLEANING.keys():
                files[name] = _ADD_CLEANING[name](files[name])
        direction = trained_direction(tokenizer)
        if direction.source:
            settings = json.loads(files.get(SETTINGS, "{}"))
            files[SETTINGS] = json_bytes(settings | {"src_lang": direction.source, "tgt_lang": direction.target})
        return files
