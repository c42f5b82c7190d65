"""`train.min_steps`: a corpus that is too small for `train.epochs` to matter is repeated, and validated often."""

import logging
import math
from collections.abc import Collection

from transformer_jax.config.draft import with_values
from transformer_jax.config.schema import Config
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError
from transformer_jax.tasks import task_class
from transformer_jax.training.corpora import Corpora

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 4  # a rough figure, which needs no tokenizer
FEWEST_TOKENS = 250  # a smaller corpus has nothing to spare for validation
HELD_OUT_SHARE = 0.1
HELD_OUT_BATCHES = 3  # so many are enough to validate on, even where they are less than that share
VALIDATIONS = 20  # in a run that `train.min_steps` has lengthened


def share_to_hold_out(config: Config, corpora: Corpora, chosen: Collection[str]) -> float | None:
    """The `data.val` of a run that would otherwise repeat its corpus with nothing to show when to stop."""
    train = config.train
    if train.steps or not train.min_steps or config.data.val or "data.val" in chosen:
        return None
    most_batches = train.min_steps / train.epochs
    batches = _estimated_batches(config, corpora.train, most_batches)
    if not FEWEST_TOKENS / train.batch_tokens <= batches < most_batches:
        return None
    share = min(HELD_OUT_SHARE, math.ceil(100 * HELD_OUT_BATCHES / batches) / 100)
    try:
        for member in corpora.mixture:
            hold_out(member.corpus, share)
    except InputError:  # too few examples. Any other fault is reported when the corpus is tokenised
        return None
    log.info(f"The corpus is small and has no data.val, so {share:.0%} of it is held out to show when to stop.")
    return share


def _estimated_batches(config: Config, corpus: Corpus, limit: float) -> float:
    """About how many batches the corpus fills. It is read only as far as `limit` of them."""
    first_counted = 1 if task_class(config.model).translates else 0  # sources have rows of their own
    batches = 0.0
    for example in corpus.read():
        text_bytes = sum(len(text.encode()) for text in example.texts[first_counted:])
        batches += text_bytes / BYTES_PER_TOKEN / config.train.batch_tokens
        if batches >= limit:
            break
    return batches


def run_length(config: Config, epoch_rows: int, batch_rows: int, chosen: Collection[str]) -> tuple[Config, int]:
    """The number of steps, and the config with enough validations in them."""
    train = config.train
    steps = train.steps or math.ceil(train.epochs * epoch_rows / batch_rows)
    is_safe_or_wanted = config.data.val or "train.min_steps" in chosen  # only validation would notice overfitting
    if train.steps or steps >= train.min_steps or not is_safe_or_wanted:
        return config, steps
    log.info(f"The epochs give only {steps:,} step(s), so train.min_steps={train.min_steps:,} applies.")
    if "train.eval_every" not in chosen:
        eval_every = min(train.eval_every, math.ceil(train.min_steps / VALIDATIONS))
        config = with_values(config, {"train.eval_every": eval_every})
    return config, train.min_steps
