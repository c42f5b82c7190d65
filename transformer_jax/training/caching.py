"""Where a run keeps its prepared corpora: in `data.cache`, which runs share, or else in its own folder."""

import base64
import contextlib
import json
import tempfile
from collections.abc import Callable, Collection, Iterator

from etils import epath

from transformer_jax import files
from transformer_jax.config.schema import Config
from transformer_jax.data.token_cache import TokenCache, file_name
from transformer_jax.errors import InputError
from transformer_jax.parallel import hosts
from transformer_jax.storage.native import RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.loading import load_tokenizer

SETTING = "data.cache"


def absolute_names(config: Config, stored: RunRecord | None, chosen: Collection[str]) -> dict[str, str]:
    """Where `data.cache` is, for the run to store. Unless the user has `chosen` it anew, it stays where it was."""
    if not config.data.cache:
        return {}
    known = stored.absolute_names.get(SETTING) if stored and SETTING not in chosen else None
    is_still_there = known and files.absolute(known).exists()  # a project's folder may have moved with it inside
    folder = files.absolute(known if known and is_still_there else config.data.cache)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{SETTING}={config.data.cache}: this is a file; name a folder")
    return {SETTING: str(folder)}


def shared_cache(config: Config, record: RunRecord) -> TokenCache | None:
    """The cache of `data.cache`, if the run has one."""
    return TokenCache(files.absolute(record.absolute_names[SETTING])) if config.data.cache else None


@contextlib.contextmanager
def token_cache(config: Config, record: RunRecord, run: RunFolder) -> Iterator[TokenCache]:
    """The cache to prepare all the run's corpora in. Afterwards its own loses what earlier settings left there."""
    if shared := shared_cache(config, record):
        yield shared
        return
    own = TokenCache(run.tokens)
    yield own
    if hosts.is_leader():
        own.remove_unused()


def cached_tokenizer(cache: TokenCache, settings: object, train: Callable[[], Tokenizer]) -> Tokenizer:
    """The tokenizer that the first run with these settings trained. Later runs thus find its tokens in the cache."""

    def trained_bytes() -> bytes:
        encoded = {name: base64.b64encode(content).decode() for name, content in train().files().items()}
        return json.dumps(encoded).encode()

    stored = json.loads(cache.load(file_name("tokenizer", settings), trained_bytes))
    with tempfile.TemporaryDirectory() as folder:
        for name, content in stored.items():
            epath.Path(folder, epath.Path(name).name).write_bytes(base64.b64decode(content))
        return load_tokenizer(epath.Path(folder))
