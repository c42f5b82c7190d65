"""Guessing which columns of a table make an example."""

from collections.abc import Iterable, Sequence

from transformer_jax.data import column_names
from transformer_jax.data.column_names import language, role, side
from transformer_jax.data.columns import ReadOptions, find_column, find_columns, spell_columns, split_columns
from transformer_jax.data.conversations import awaits_reply, is_conversation
from transformer_jax.data.guess.cells import Cells, text_columns
from transformer_jax.data.tables import COLUMNS_SETTING, Picked
from transformer_jax.errors import InputError

LISTED_COLUMNS = 30  # in a message


class Columns:
    """The columns of a table, as its header and its first examples show them.

    Args:
        names: The name of each column. They are empty if there is no header.
        rows: A sample of the rows below the header.
        all_rows: All of those rows. They are read only if a rule must look beyond the sample, and at most once.
    """

    def __init__(self, names: Sequence[str], rows: list[Cells], all_rows: Iterable[Cells] = ()) -> None:
        self.names = names
        self.rows = rows
        self.all_rows = all_rows
        self.roles = [role(name) for name in names]

    def with_role(self, *roles: str) -> list[int]:
        return [column for column, found in enumerate(self.roles) if found in roles]

    def first_value(self, column: int) -> object:
        """The first cell of a column that is not empty, or else an empty string."""
        return next((row[column] for row in self.rows if row[column] not in (None, "")), "")

    def holds_conversations(self, column: int) -> bool:
        """Whether at least half of a column's cells do. Among documents, one may well be a chat in JSON."""
        cells = [row[column] for row in self.rows if row[column]]
        return 2 * sum(map(is_conversation, cells)) >= len(cells) > 0

    def make_conversations(self, picked: Picked) -> bool:
        """Whether the picked columns are lists of messages, after any system prompt."""
        lists = [column for parts in picked for column in parts if self.roles[column] != "system"]
        return bool(lists) and all(map(self.holds_conversations, lists))

    def advice(self, setting: str = COLUMNS_SETTING) -> str:
        """The end of a refusal: how to pick columns, with a sample of each."""
        listed = []
        for column, name in enumerate(self.names[:LISTED_COLUMNS]):
            label = f"{column + 1} {name!r}" if name else f"{column + 1}"
            listed.append(f"{label}: {self.first_value(column)!r:.40}")
        return f"Pick by name or number with {setting}: {'; '.join(listed)}"


def asked_for_columns(where: str, columns: Columns, options: ReadOptions) -> Picked | None:
    """The columns that are asked for or bound, if any. It is an error if one that is asked for is not there."""
    names = columns.names
    if picked := options.find(names):
        return picked
    if options.columns:
        missing = [column for column in split_columns(options.columns) if not find_columns(column, names)]
        first_row = names if any(names) else columns.rows[0]
        shown = ", ".join(repr(cell[:30]) for cell in first_row[:LISTED_COLUMNS])
        raise InputError(f"{where}: data.columns={missing[0]} is no single name or number (from 1) among {shown}")
    return None


def pick_columns(where: str, columns: Columns, options: ReadOptions) -> Picked:
    """The columns that are asked for or bound, or else those that their names and cells point to."""
    if picked := asked_for_columns(where, columns, options):
        return picked
    if options.example_format.takes_conversations and (picked := _conversation_columns(where, columns)):
        return picked

    names = columns.names
    texts = text_columns(names, columns.rows)
    picked = _guess(columns, texts, options)
    if not (picked or options.example_format.takes_conversations) and any(map(columns.holds_conversations, texts)):
        raise InputError(
            f"{where}: the table holds conversations, which need a decoder with a chat template, and this model is "
            "none. In training, name one with train.init_from"
        )
    if not picked:
        raise InputError(f"{where}: {_what_is_unclear(texts, options)}. {columns.advice()}")
    if options.contradicts(spell_columns(picked, names)):
        problem = f"these are not the columns that the model is trained on, {options.bound_names}"
        raise InputError(f"{where}: {problem}. {columns.advice()}")
    return picked


def _conversation_columns(where: str, columns: Columns) -> Picked | None:
    """A column of messages, after the system prompt's if there is one. Other texts beside it only repeat its parts."""
    system = columns.with_role("system")
    candidates = [find_column(name, columns.names) for name in column_names.CONVERSATIONS]
    texts = [column for column in text_columns(columns.names, columns.rows) if column not in system]
    if len(texts) == 1:
        candidates += texts
    for column in candidates:
        if column is not None and columns.holds_conversations(column):
            _refuse_separate_reply(where, columns, column)
            _refuse_separate_instructions(where, columns)
            return ((*system, column),)
    if sorted(columns.names) == ["content", "role"]:
        raise InputError(
            f'{where}: each row is one message, but a row must be a whole conversation: {{"messages": [...]}}. '
            f"To read the messages as documents, pick their column with {COLUMNS_SETTING}"
        )
    return None


def _refuse_separate_reply(where: str, columns: Columns, column: int) -> None:
    """Refuses conversations that end with a question whose answer is in another column, as that would be lost."""
    # A reply that is a message object gives the columns `role` and `content`.
    message = columns.with_role("content") if "role" in columns.names else []
    for answer in [*columns.with_role(*column_names.ANSWERS), *message]:
        for row in columns.rows:
            if answer != column and row[answer] and awaits_reply(row[column]):
                raise InputError(
                    f"{where}: a conversation's last reply seems to be in {columns.names[answer]!r}. Move it into the "
                    f"list of messages, or leave it out by naming only the list with {COLUMNS_SETTING}"
                )


def _refuse_separate_instructions(where: str, columns: Columns) -> None:
    """Refuses a field that is a system prompt in some exports, and a note on the row in others."""
    column = find_column("instructions", columns.names)
    if column is not None and columns.first_value(column):
        raise InputError(
            f"{where}: {columns.names[column]!r} may be a system prompt. If it is, rename it 'system'. "
            f"If not, leave it out by naming only the list of messages with {COLUMNS_SETTING}"
        )


def _guess(columns: Columns, texts: list[int], options: ReadOptions) -> Picked | None:
    """The columns of an example, or None if that is unclear. `texts` are those that hold text."""
    example_format = options.example_format
    prompt = _prompt_columns(columns)
    answers: list[int] = []  # named `output`, `answer` or the like
    targets: list[int] = []  # those, or else texts named `target`, `summary` or the like
    if example_format.takes_pairs:
        answers = columns.with_role(*column_names.ANSWERS)
        targets = answers or [column for column in columns.with_role(*column_names.TARGETS) if column in texts]

    # 1. A prompt and its answer, if there is no other text.
    if prompt and len(targets) == 1 and set(texts) <= {*prompt, *targets}:
        if _has_unknown_column_that_varies(columns, used=prompt + targets):
            return None
        return tuple(prompt), tuple(targets)

    # 2. A named document.
    if example_format.takes_documents and (document := _named_document(columns, answers, targets)):
        return document

    # 3. The columns that hold text, unless they are a prompt and an answer with something else.
    if prompt and targets:
        return None
    return _remaining_texts(columns, texts, options)


def _prompt_columns(columns: Columns) -> list[int]:
    """The columns that are named as parts of a prompt, in the order in which they are joined."""
    is_chat = bool(columns.with_role(*column_names.ASSISTANTS))
    parts = [part for part in column_names.PROMPT_PARTS if is_chat or part not in column_names.USERS]
    return [column for part in parts for column in columns.with_role(part)]


def _has_unknown_column_that_varies(columns: Columns, used: list[int]) -> bool:
    """Such a column may look like labels and yet belong to the prompt, as a task or the choices of a question do."""
    harmless = columns.with_role(*column_names.METADATA, "source")  # beside a prompt, where a row is from
    unknown = [column for column, name in enumerate(columns.names) if name and column not in used + harmless]
    if not unknown:
        return False
    first_row = columns.rows[0]
    return any(row[column] != first_row[column] for row in columns.all_rows for column in unknown)


def _named_document(columns: Columns, answers: list[int], targets: list[int]) -> Picked | None:
    """A column such as `text` or `body`, if reading only that loses no answer."""
    for name in column_names.DOCUMENTS:
        if not (picked := find_columns(name, columns.names)):
            continue
        [[document]] = picked
        # Beside `text`, a `target` or a `summary` is an annotation. Beside `document`, it is what to learn.
        needed = answers if name == "text" else targets
        if all(str(row[column]) in str(row[document]) for row in columns.rows for column in needed):
            return picked
    return None


def _remaining_texts(columns: Columns, texts: list[int], options: ReadOptions) -> Picked | None:
    """The only text as a document, or two texts as a pair if their names give the direction."""
    text_counts = options.example_format.text_counts
    named_sides = columns.with_role(*column_names.SOURCES, *column_names.TARGETS)
    sides = [column for column in texts if column in named_sides or language(columns.names[column])]
    if len(sides) == 2:
        texts = sides  # any other text is a note
    if len(texts) not in text_counts:
        return None

    if len(texts) == 1:
        # Where a pair would do too, only its name can tell a label beside the text from a short answer.
        if options.example_format.takes_pairs and _may_have_short_answers(columns, texts[0]):
            return None
        return ((texts[0],),)

    first, second = sorted(texts, key=lambda column: side(columns.names[column]))
    if _goes_in_this_direction(columns.names[first], columns.names[second], options):
        return (first,), (second,)
    return None


def _may_have_short_answers(columns: Columns, text_column: int) -> bool:
    """Whether any column but the text is filled, and is not named as an id, a label or the like."""
    settled = [text_column, *columns.with_role(*column_names.METADATA)]
    return any(columns.first_value(column) != "" for column in range(len(columns.names)) if column not in settled)


def _goes_in_this_direction(first_name: str, second_name: str, options: ReadOptions) -> bool:
    if column_names.give_direction(first_name, second_name):
        return True
    # With data.header=true, a translator reads on below a header of foreign words as it would with none.
    is_foreign = not (column_names.mentions_a_side(first_name) or column_names.mentions_a_side(second_name))
    return bool(options.header) and is_foreign and not options.example_format.takes_documents


def _what_is_unclear(texts: list[int], options: ReadOptions) -> str:
    example_format = options.example_format
    if len(texts) not in example_format.text_counts:
        wanted = example_format.describe_text_counts()
        return f"it is not clear what to read, as {len(texts)} column(s) hold text and this model takes {wanted}"
    if len(texts) == 1:
        return f"column {texts[0] + 1} holds text, but it is not clear whether others belong to the example"
    return "the names do not settle which columns the model is given and which it learns to write"
