"""Conversations, as a table's rows hold them: OpenAI's `messages`, and ShareGPT's `conversations`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformer_jax.data import column_names
from transformer_jax.data.tables import SURROGATE
from transformer_jax.errors import InputError

Message = dict[str, Any]  # a `role`, its `content` as text, and whatever else the row gave, such as `tool_calls`

KEYS = {"role": "content", "from": "value"}  # the key of a message's role, and that of its content
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
# A list of messages may be written out in a string, as in a CSV's cell.
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
WRITTEN_KEY = re.compile(r"""["'](\w+)["']\s*:""")


def is_conversation(cell: object) -> bool:
    """Whether a cell starts as a list of messages does."""
    if isinstance(cell, str):
        keys = WRITTEN_KEY.findall(cell.casefold()) if LIST_OF_OBJECTS.match(cell) else []
        return any(role_key in keys and content_key in keys for role_key, content_key in KEYS.items())
    if not (isinstance(cell, list) and cell and isinstance(cell[0], dict)):
        return False
    return any(key.casefold() in KEYS for key in cell[0])


def awaits_reply(cell: object) -> bool:
    """Whether a cell is a conversation that ends with the user's turn."""
    try:
        messages = read_messages({"messages": cell}, where="")
    except InputError:  # which is raised again, with its line, when the row is read
        return False
    return bool(messages) and messages[-1]["role"] == "user"


def read_messages(cells: Mapping[str, object], where: str) -> list[Message]:
    """The messages in a row's cells, which come by name, with the keys and the roles that chat templates expect."""
    messages = []
    for name, cell in cells.items():
        place = f"{where}: {name!r}"
        if column_names.role(name) != "system":
            items = _list(cell, place)
            messages += [_message(item, f"{where}: message {number}") for number, item in enumerate(items, 1)]
        elif cell:
            messages.append({"role": "system", "content": _text(cell, place)})
    if len(messages) > 1 and messages[0] == messages[1] and messages[0]["role"] == "system":
        del messages[0]  # the column only repeats the first message
    return messages


def _list(cell: object, where: str) -> list[Any]:
    """A list, which may be written out as JSON."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not a list in JSON ({getattr(error, 'msg', error)})") from None
    if cell is None:
        raise InputError(f"{where} is missing")
    if not isinstance(cell, list):
        raise InputError(f"{where} is {cell!r:.30}, not a list")
    return cell


def _message(item: object, where: str) -> Message:
    fields = {key.casefold(): value for key, value in item.items()} if isinstance(item, dict) else {}
    # A table that went through Arrow has every key in every message, and null where it does not apply.
    fields = {key: value for key, value in fields.items() if value is not None}
    role_key = next((key for key in KEYS if key in fields), None)
    if role_key is None:
        raise InputError(f'{where} must be like {{"role": "user", "content": "..."}}, not {item!r:.40}')

    written_role = fields.pop(role_key)
    role = ROLES.get(str(written_role).strip().casefold())
    if role is None:
        raise InputError(f"{where} has the role {written_role!r:.30}, which is none of {', '.join(ROLES)}")

    content_key = KEYS[role_key]
    if content_key not in fields and not fields.get("tool_calls"):
        raise InputError(f"{where} has no {content_key!r}")
    content = _text(fields.pop(content_key, ""), where)
    return fields | {"role": role, "content": content}


def _text(content: object, where: str) -> str:
    """A message's content is a string, or a list of parts such as {"type": "text", "text": "..."}."""
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError(f"{where} holds {content!r:.40}, which is not text")
    text = "".join(part["text"] for part in parts)
    if SURROGATE.search(text):
        raise InputError(f"{where} has half of a surrogate pair, which is not text")
    return text


def as_pair(messages: Sequence[Message]) -> tuple[str, str]:
    """A conversation as two texts: all that the assistant is given, and all that it writes."""
    given = [message["content"] for message in messages if message["role"] != "assistant"]
    written = [message["content"] for message in messages if message["role"] == "assistant"]
    return "\n".join(given), "\n".join(written)
