"""Fine-tuning on conversations: a decoder learns each of the assistant's turns, and the token that ends it.

The model's chat template frames a conversation, exactly as it does for `Model.chat`.

input     <user> Hi    <end>   <model> Hello <end>  <user> Bye   <end>   <model> Bye
label     Hi     <end> <model> Hello   <end> <user> Bye    <end> <model> Bye     <end>
weight    0      0     0       1       1     0      0      0     0       1       1
"""

import dataclasses
import itertools
from collections.abc import Sequence

from transformer_jax.data import packing
from transformer_jax.data.conversations import Message
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.store import Lengths, Summary, input_sizes
from transformer_jax.errors import InputError
from transformer_jax.tasks.language_model import LanguageModel
from transformer_jax.tasks.texts import MAX_TOKEN_CHARACTERS
from transformer_jax.tasks.tokenizing import Encoded
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

NO_TEMPLATE = (
    "the corpus holds conversations, but this model has no chat template to write them out with. Use a model that "
    "was tuned for chat (often named -Instruct or -it; in training, as train.init_from or data.tokenizer), put a "
    "chat_template.jinja in a Hugging Face model's folder, or give documents or pairs of a prompt and an answer. If "
    "the table has those too, name them, as in data.columns=text"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversations(LanguageModel):
    """The task of a decoder on a corpus of conversations."""

    empty_is = "with no assistant turn"

    @classmethod
    def train_tokenizer(cls, corpus: Corpus, plan: VocabularyPlan) -> Tokenizer:
        raise InputError(NO_TEMPLATE)

    def check_tokenizer(self) -> None:
        super().check_tokenizer()
        if not self._template:
            raise InputError(NO_TEMPLATE)

    @property
    def _template(self) -> str:
        return getattr(self.tokenizer, "chat_template", None) or ""

    def encode(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally] = ()) -> list[Encoded]:
        encoded = []
        for example in examples:
            try:
                encoded.append(self._encode_conversation(example.messages))
            except InputError as error:
                raise InputError(f"{example.where}: {error}") from None
        if tallies and not self.tokenizer.knows_every_character:
            super().encode(examples, tallies)  # only to count the unknown characters
        return encoded

    def _encode_to_score(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally]) -> list[Encoded]:
        """The assistant's turns are scored as they are learned, each with its end token."""
        return self.encode(examples, tallies)

    def _encode_conversation(self, messages: Sequence[Message]) -> Encoded:
        """The context is all before the first reply. The target runs to the end of the last, with gaps between them."""
        from transformer_jax.tokenizers.chat import chat_format  # which imports Jinja

        replies = [message for message in messages if message["role"] == "assistant"]
        learned = list(filter(_is_learned, replies))
        if not learned:
            return Encoded([], [], text_bytes=0, is_empty=True)
        if sum(len(message["content"]) for message in messages) > self.max_length * MAX_TOKEN_CHARACTERS:
            return Encoded([], [], text_bytes=0, is_too_long=True)
        if "tool_calls" not in self._template and any(reply.get("tool_calls") for reply in replies):
            raise InputError("the model's chat template would leave out the assistant's tool_calls")

        tokens, all_spans = chat_format(self.tokenizer).conversation(messages)
        spans = list(itertools.compress(all_spans, map(_is_learned, replies)))
        start = spans[0][0]
        end = spans[-1][1]
        return Encoded(
            context=tokens[:start],
            target=tokens[start:end],
            text_bytes=sum(len(reply["content"].encode()) for reply in learned),
            is_too_long=self.pair_length(start, end - start) > self.max_length,
            gaps=[(earlier[1] - start, later[0] - start) for earlier, later in itertools.pairwise(spans)],
        )

    def row_shape(self, lengths: Lengths, paired: bool, window: int) -> packing.RowShape:
        return packing.RowShape(packing.tight_row_length(input_sizes(lengths)))

    @property
    def _starts_every_window(self) -> bool:
        """The template alone says what a conversation starts with."""
        return False

    @property
    def cache_key(self) -> object:
        return "conversations"

    def describe(self, summary: Summary) -> str:
        counts = f"{summary.examples:,} conversations, {summary.tokens:,} tokens"
        return f"{counts} of which {summary.scored_tokens:,} are the assistant's"

    def _is_usable(self, example: Example, max_length: int) -> bool:
        [conversation] = dataclasses.replace(self, max_length=max_length).encode([example])
        return not (conversation.is_empty or conversation.is_too_long)


def _is_learned(reply: Message) -> bool:
    """A blank turn would teach the model to say nothing. OpenAI's format marks a turn to pass over with weight 0."""
    return bool(reply["content"].strip() or reply.get("tool_calls")) and reply.get("weight") != 0
