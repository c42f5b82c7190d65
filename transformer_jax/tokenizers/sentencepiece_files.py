"""The tokenizers that come as one SentencePiece model and no tokenizer.json: M2M-100's, mBART's and mT5's.

The model only cuts a text into pieces. Each family numbers them in its own way, and adds tokens after them.
"""

from collections.abc import Sequence

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.pretrained import (
    ADDED_WORDS,
    FAIRSEQ_MODEL,
    PIPELINE,
    SETTINGS,
    T5_MODEL,
    VOCABULARY,
    PretrainedTokenizer,
)

# No file lists these, and their order gives their ids.
_MBART_25 = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM "
    "ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_MBART_50 = _MBART_25 + (
    " af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE "
    "sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)
_MBART_LANGUAGES = {"MBartTokenizer": _MBART_25, "MBart50Tokenizer": _MBART_50}
_M2M_LANGUAGES = {  # by the setting `language_codes`
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi "
        "hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns "
        "oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh "
        "zu"
    ),
    "wmt21": "en ha is ja cs ru zh de",
}
_T5_SENTINELS = 100  # unless the setting `extra_ids` says otherwise


class SentencePieceFileTokenizer(PretrainedTokenizer):
    """A pretrained tokenizer with one SentencePiece model for all languages."""

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        super().__init__(files, folder, conventions)
        if self._is_t5() and T5_MODEL in files:
            self._model = self._sentencepiece(T5_MODEL)
            ids = _numbered(self._model_pieces())
            added = self._sentinels()
        elif self.class_name == "M2M100Tokenizer" and {FAIRSEQ_MODEL, VOCABULARY} <= files.keys():
            self._model = self._sentencepiece(FAIRSEQ_MODEL)
            ids = self._numbered_pieces()
            added = self._m2m_codes()
        elif self.class_name in _MBART_LANGUAGES and FAIRSEQ_MODEL in files:
            self._model = self._sentencepiece(FAIRSEQ_MODEL)
            # fairseq's four special tokens take the place of SentencePiece's three.
            ids = _numbered(["<s>", "<pad>", "</s>", "<unk>", *self._model_pieces()[3:]])
            added = [*_MBART_LANGUAGES[self.class_name].split(), "<mask>"]
        else:
            missing = VOCABULARY if self.class_name == "M2M100Tokenizer" else PIPELINE
            raise InputError(f"{folder} needs {missing}, which transformers writes with save_pretrained")

        added_ids = _numbered(added, first=len(ids))
        self._set_vocabulary(ids | added_ids, template=None, special_ids=added_ids.values())
        self._refuse_other_added_tokens()
        self._text_pieces = ids
        self.unknown_id = ids.get("<unk>", self._model.unk_id())

    def _is_t5(self) -> bool:
        """Other families have a file of the same name, and do more to a text than T5 does."""
        model_type = self.conventions.config.get("model_type") if self.conventions else None
        if self.class_name:
            return self.class_name in ("T5Tokenizer", "MT5Tokenizer")
        return model_type in ("t5", "mt5")

    def _model_pieces(self) -> list[str]:
        return self._model.id_to_piece(list(range(self._model.vocab_size())))

    def _refuse_other_added_tokens(self) -> None:
        """transformers finds a user's added tokens in a text before SentencePiece cuts it."""
        listed = [token.get("content") for token in self._settings.get("added_tokens_decoder", {}).values()]
        if ADDED_WORDS in self._files:
            listed += self._json(ADDED_WORDS)
        for piece in listed:
            if piece not in self._ids:
                raise InputError(f"{self._folder}: the added token {piece} is not supported without {PIPELINE}")

    def _sentinels(self) -> list[str]:
        count = self._settings.get("extra_ids", _T5_SENTINELS)
        if not isinstance(count, int):
            raise InputError(f"{self._folder / SETTINGS}: extra_ids must be a whole number, not {count!r}")
        return [f"<extra_id_{number}>" for number in reversed(range(count))]

    def _m2m_codes(self) -> list[str]:
        name = str(self._settings.get("language_codes", "m2m100"))
        if name not in _M2M_LANGUAGES:
            raise InputError(f"{self._folder / SETTINGS}: language_codes={name} is not supported")
        return [f"__{language}__" for language in _M2M_LANGUAGES[name].split()]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        assert self.unknown_id is not None
        cut = self._model.encode(list(texts), out_type=str)
        return [[self._text_pieces.get(piece, self.unknown_id) for piece in pieces] for pieces in cut]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = (self._model.decode_pieces(self.pieces(self._text_ids(ids))) for ids in sequences)
        return [self._clean_up_spaces(text.strip()) for text in texts]


def _numbered(pieces: Sequence[str], first: int = 0) -> dict[str, int]:
    return {piece: token for token, piece in enumerate(pieces, first)}
