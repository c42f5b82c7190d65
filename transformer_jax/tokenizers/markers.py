"""Encoding a text in which some markers, such as `<|im_end|>`, are tokens and all others stay text.

Encoding the parts between the markers one by one would not give the model's own ids: a marker may swallow the spaces
beside it, and only a text's first word may get a leading space. So the whole text goes through a copy of the pipeline
in which each marker has a random name that no text holds, and only the chosen markers are spelt that way.
"""

import copy
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.base import pattern_of


class Marker(NamedTuple):
    """One occurrence of a marker in a text."""

    start: int
    end: int
    name: str


class MarkerEncoder:
    """A tokenizer's pipeline that reads markers only where it is told to.

    Args:
        spec: The content of a tokenizer.json.
        ids: The id of each marker. All are among its added tokens.
    """

    def __init__(self, spec: pipelines.Spec, ids: dict[str, int]) -> None:
        self.ids = ids
        self._spec = spec
        self._pattern = pattern_of(ids)
        self._marker_ids = frozenset(ids.values())
        secret = secrets.token_hex(16)
        self._aliases = {name: f"<{secret}x{token_id}>" for name, token_id in ids.items()}
        self._pipelines: dict[bool, Any] = {}

    def find(self, text: str) -> list[Marker]:
        """Every marker that the text spells."""
        return [Marker(match.start(), match.end(), match.group()) for match in self._pattern.finditer(text)]

    def encode(self, text: str, markers: Sequence[Marker]) -> list[int]:
        """The ids of the text, with exactly one token for each of `markers`."""
        parts = []
        position = 0
        for marker in markers:
            parts += [text[position : marker.start], self._aliases[marker.name]]
            position = marker.end
        aliased = "".join(parts) + text[position:]

        ids = self._run(aliased, anywhere=False)
        if len(self.positions(ids)) < len(markers):  # an added token may be set to match only as a word of its own
            ids = self._run(aliased, anywhere=True)
        return ids

    def positions(self, ids: Sequence[int]) -> list[int]:
        """Where the markers are among the ids."""
        return [position for position, token_id in enumerate(ids) if token_id in self._marker_ids]

    def _run(self, text: str, anywhere: bool) -> list[int]:
        if anywhere not in self._pipelines:
            self._pipelines[anywhere] = pipelines.compiled(self._aliased_spec(anywhere))
        pipeline, options = self._pipelines[anywhere]
        [encoding] = pipeline.encode_batch([text], add_special_tokens=False, **options)
        return list(encoding.ids)

    def _aliased_spec(self, anywhere: bool) -> pipelines.Spec:
        added_tokens = copy.deepcopy(self._spec["added_tokens"])
        for token in added_tokens:
            if token["content"] in self._aliases:
                token["content"] = self._aliases[token["content"]]
                token["special"] = False  # a compiled pipeline reads no special token
                if anywhere:
                    token |= {"normalized": False, "single_word": False}
        return self._spec | {"added_tokens": added_tokens, "model": _renamed(self._spec["model"], self._aliases)}


def _renamed(model: pipelines.Spec, aliases: dict[str, str]) -> pipelines.Spec:
    """A tokenizer's model with some pieces renamed, so that it can no longer put them together from text."""
    renamed = dict(model)
    if isinstance(model["vocab"], list):
        renamed["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        renamed["vocab"] = {aliases.get(piece, piece): token_id for piece, token_id in model["vocab"].items()}
    if model.get("unk_token") in aliases:
        renamed["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        renamed["merges"] = pipelines.merges_without(model, aliases)
    return renamed
