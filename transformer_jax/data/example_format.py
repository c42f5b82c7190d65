"""What an example is: the format in which a task asks a corpus for its texts."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ExampleFormat:
    """The examples that a task takes. It is all that the reading of a corpus knows about the model.

    Attributes:
        takes_documents: Whether an example may be a single text.
        pair_roles: What the log calls the two texts of a pair. None if the task takes no pairs.
        strips: Whether white space is removed from both ends of each text.
        takes_conversations: Whether an example may be a list of messages.
        needs_label: Whether each example has a label beside its texts.
    """

    takes_documents: bool
    pair_roles: tuple[str, str] | None = None
    strips: bool = False
    takes_conversations: bool = False
    needs_label: bool = False

    @property
    def takes_pairs(self) -> bool:
        return self.pair_roles is not None

    @property
    def needs_table(self) -> bool:
        """Whether an example always has several parts, so that one column or running text will not do."""
        return self.needs_label or not self.takes_documents

    @property
    def text_counts(self) -> tuple[int, ...]:
        """How many texts an example may have."""
        counts = []
        if self.takes_documents:
            counts.append(1)
        if self.takes_pairs:
            counts.append(2)
        return tuple(counts)

    def describe_text_counts(self) -> str:
        return " or ".join(map(str, self.text_counts))


TRANSLATION_PAIRS = ExampleFormat(takes_documents=False, pair_roles=("source", "target"), strips=True)
DOCUMENTS_OR_PROMPTS = ExampleFormat(takes_documents=True, pair_roles=("prompt", "answer"), takes_conversations=True)
DOCUMENTS_ONLY = ExampleFormat(takes_documents=True)
LABELLED_TEXTS = ExampleFormat(takes_documents=True, pair_roles=("first text", "second text"), needs_label=True)
