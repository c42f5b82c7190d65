"""A shard is the part of a corpus that is read, tokenised and cached alone: a file, or a pair of aligned files."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable

from transformer_jax.data.example import Examples

Transform = Callable[[Examples], Examples]


@dataclasses.dataclass(frozen=True)
class Shard:
    """Some consecutive examples of a corpus.

    Attributes:
        name: What messages call it.
        read: Gives its examples, any number of times. It opens no other shard.
        key: A hash of its content and of how that is read. Shards with the same key have the same texts and labels.
            It depends neither on where the shard is nor on the other shards.
    """

    name: str
    read: Callable[[], Examples]
    key: str

    @classmethod
    def of_examples(cls, name: str, read: Callable[[], Examples]) -> "Shard":
        """A shard that no file stands for. Its examples are read once, for its key."""
        digest = hashlib.sha256()
        for example in read():
            digest.update(ascii((list(example.texts), example.label, list(example.messages))).encode())
        return cls(name, read, digest.hexdigest())

    def view(self, transform: Transform, settings: object) -> "Shard":
        """The shard as `transform` changes it. `settings` are all that decides what `transform` does."""
        return Shard(self.name, functools.partial(_transformed, transform, self.read), key_of(self.key, settings))


@dataclasses.dataclass(frozen=True)
class ShardedExamples:
    """The `Corpus.read` of a corpus that has shards. Called, it gives the examples of each in turn."""

    shards: tuple[Shard, ...]

    def __call__(self) -> Examples:
        for shard in self.shards:
            yield from shard.read()


def key_of(*values: object) -> str:
    """A hash of plain values, which is the same in every process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _transformed(transform: Transform, read: Callable[[], Examples]) -> Examples:
    return transform(read())
