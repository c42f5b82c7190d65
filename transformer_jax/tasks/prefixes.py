"""Which prefix a translator's source gets: the caller's, one written in the line, or the one that it always had."""

from collections.abc import Iterable

from transformer_jax.errors import InputError


class Prefixes:
    """The prefix that a caller has `given`, if any, and those that the model was `trained` with.

    `trained` has the empty one too if some training text had no prefix.
    """

    def __init__(self, given: str = "", trained: Iterable[str] = ()) -> None:
        self._trained = list(trained)
        self._longest_first = sorted(filter(str.strip, self._trained), key=len, reverse=True)
        is_needed = bool(self._trained) and len(self._longest_first) == len(self._trained)
        self.must_be_chosen = is_needed and len(self._trained) > 1
        self._default = self._trained[0] if is_needed and not self.must_be_chosen else ""
        # The space at a prefix's end is easily left out.
        self._given = next((prefix for prefix in self._longest_first if prefix.strip() == given.strip()), given)
        if self.must_be_chosen and not any(_one_starts_other(given, prefix) for prefix in self._trained):
            raise InputError(f"the model was trained with one of the prefixes {self.listed}, not {given!r}")

    @property
    def usual(self) -> str:
        """The prefix of a line that has none written in it."""
        return self._given or self._default

    def split(self, line: str) -> tuple[str, str]:
        """The line's prefix, and its text without that."""
        return self._split_at_trained(line) or (self.usual, line)

    def before(self, line: str) -> str:
        """The line with its prefix. An empty one stays empty."""
        return "".join(self.split(line)) if line else ""

    def check(self, line: str, where: str) -> None:
        """Refuses a line for which the model would have to guess what to do."""
        if self.must_be_chosen and line.strip() and not self._split_at_trained(line):
            instead = f"not {self._given!r}" if self._given else "and this has none"
            raise InputError(
                f"{where}: the model was trained with one of the prefixes {self.listed} before every source, "
                f"{instead}. Choose one with --prefix (prefix= in Python), or start each line with one"
            )

    @property
    def listed(self) -> str:
        return ", ".join(map(repr, self._trained))

    def _split_at_trained(self, line: str) -> tuple[str, str] | None:
        """The trained prefix that the given one and the line's start make together, and the rest of the line.

        A tag in the line takes the place of a given one, unless training had them together. A plain word may be text.
        """
        together = self._split_written(self._given + line)
        if together and together[0] == self._given:
            own = self._split_written(line)
            if own and not own[0].rstrip()[-1].isalnum():
                return own
        return together

    def _split_written(self, line: str) -> tuple[str, str] | None:
        line = line.lstrip()
        for prefix in self._longest_first:
            words = prefix.strip()
            rest = line.removeprefix(words)
            ends_within_a_word = prefix[-1].isspace() and (words[-1] + rest[:1]).isalnum()
            if rest != line and rest.strip() and not ends_within_a_word:
                return prefix, rest.lstrip()
        return None


def _one_starts_other(given: str, trained: str) -> bool:
    """A given prefix may go on after a trained one, or leave the rest of one to each line."""
    given, trained = given.strip(), trained.strip()
    return given.startswith(trained) or trained.startswith(given)
