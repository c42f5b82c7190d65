"""One engine for all decoding, with continuous batching. It is handed a module and knows no `ModelConfig`.

requests.py     what goes in and what comes out
scheduler.py    `Engine`: which request is in which row, and which wait
planning.py     the shapes of the batches
batch.py        a batch on the device, and the compiled programs that work on it
strategies.py   how tokens are chosen: by beam search or by sampling
runners.py      how a module is run: with our KV cache, with a cache of its own, or with none
ensemble.py     several modules, run as one
cache_check.py  which of those a module can be trusted with
conversation.py the engine for a chat, which goes on from the KV cache of the turn before
prefix_cache.py that cache, and reading new tokens into it
fixed/          the engine with a few shapes that are compiled ahead, for a server and after `Model.warm_up`
"""

from transformer_jax.engine.planning import ModelSizes
from transformer_jax.engine.requests import FinishReason, Request, ScoredToken, Update
from transformer_jax.engine.scheduler import Engine

__all__ = ["Engine", "FinishReason", "ModelSizes", "Request", "ScoredToken", "Update"]
