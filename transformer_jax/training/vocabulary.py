"""The tokenizer of a model that starts from nothing: the one that `data.tokenizer` names, or one trained for it."""

import dataclasses
import functools
import logging
from collections.abc import Collection

from transformer_jax.config.schema import Config
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.storage.tokenizer_source import read_tokenizer
from transformer_jax.tasks import task_class
from transformer_jax.tasks.sources import split_prefix
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.placeholders import protect
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan
from transformer_jax.training.caching import cached_tokenizer
from transformer_jax.training.corpora import Corpora

log = logging.getLogger(__name__)


def new_tokenizer(
    config: Config, corpora: Corpora, chosen: Collection[str], cache: TokenCache | None = None
) -> Tokenizer:
    """The tokenizer of a new run with no `train.init_from`.

    `chosen` are the settings that the user gave. A tokenizer that is trained is shared through `cache`.
    """
    if config.data.tokenizer:
        return _existing(config, corpora)
    if not isinstance(config.data.val, float):  # reading a held-out share means reading the whole corpus
        for validation_set in corpora.validation_sets:
            for _ in validation_set.corpus.read():  # so that a broken one is refused before the long work
                pass
    may_grow = "model.vocab_size" not in chosen
    plan = VocabularyPlan(config.model.vocab_size, may_grow, reserved_symbols(config))
    return _trained(config, corpora, plan, cache)


def reserved_symbols(config: Config) -> tuple[str, ...]:
    """The texts that a new vocabulary holds as single tokens."""
    return tuple(dict.fromkeys([*(config.data.symbols or ()), *config.data.tags]))


def _trained(config: Config, corpora: Corpora, plan: VocabularyPlan, cache: TokenCache | None) -> Tokenizer:
    task = task_class(config.model, corpora.train)
    train = functools.partial(task.train_tokenizer, corpora.sample, plan)
    if cache is None:
        return train()
    text = [[shard.key for shard in member.corpus.shards] for member in corpora.mixture]
    return cached_tokenizer(cache, (task.__name__, plan, text, corpora.weights), train)


def _existing(config: Config, corpora: Corpora) -> Tokenizer:
    name = config.data.tokenizer
    try:
        tokenizer = task_class(config.model, corpora.train).borrow_tokenizer(read_tokenizer(name), corpora.sample)
    except InputError as error:
        raise InputError(f"data.tokenizer={name}: {error}") from None
    check_symbols(config, tokenizer, name)
    log.info(f"The tokenizer is that of {name}, with {tokenizer.vocab_size:,} pieces.")
    return tokenizer


def check_symbols(config: Config, tokenizer: Tokenizer, owner: str) -> None:
    """Refuses `data.symbols` that the finished vocabulary of `owner` does not read as single tokens."""
    for symbol in config.data.symbols or ():
        [ids] = tokenizer.encode([symbol])
        if symbol not in tokenizer.pieces(ids):
            raise InputError(f"data.symbols cannot add {symbol} to the vocabulary of {owner}: leave it out")


def check_prefixes(config: Config, tokenizer: Tokenizer) -> None:
    """Refuses a prefix with a placeholder, which the model would not see and every translation would get."""
    if not tokenizer.keeps_placeholders:
        return
    for entry in config.data.train_entries:
        _, rest = split_prefix(tokenizer, entry.prefix or "")
        if spans := protect(rest).spans:
            raise InputError(
                f"the prefix {entry.prefix!r} holds {spans[0].text}, which translations keep as a placeholder: "
                "use a tag such as <2de>"
            )


def with_vocabulary(config: Config, tokenizer: Tokenizer, chosen: Collection[str]) -> Config:
    """The config with a model that fits the tokenizer."""
    start_token = config.model.start_token
    # Hugging Face's translators start from a token. Only a SentencePiece vocabulary has room for one of zeros.
    needs_real_start = task_class(config.model).translates and not isinstance(tokenizer, SentencePieceTokenizer)
    if needs_real_start and start_token == ZERO_VECTOR and "model.start_token" not in chosen:
        start_token = tokenizer.end_id
    try:
        model = dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size, start_token=start_token)
    except ValueError as error:  # a start token beyond the pieces that the corpus supports
        raise InputError(f"model.{error}") from None
    return dataclasses.replace(config, model=model)
