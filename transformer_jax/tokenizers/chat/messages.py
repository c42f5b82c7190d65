"""A conversation is a list of messages, such as `{"role": "user", "content": "Hello"}`."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformer_jax.errors import InputError, first_line

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A copy of the messages that holds only JSON's types, which are all that a template may see."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise InputError(
            'a conversation is a list of messages, such as [{"role": "user", "content": "Hello"}], '
            f"not {reprlib.repr(messages)}"
        )
    return [_checked_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _checked_message(message: Mapping[str, Any], name: str) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(f"{name} must have a role and a content, and is {reprlib.repr(message)}")
    # A table gives every message the keys of all others, as None.
    given = {key: value for key, value in message.items() if value is not None}
    try:
        plain = json.loads(json.dumps(given, ensure_ascii=False).encode())
    except UnicodeEncodeError as error:
        raise InputError(f"{name}: U+{ord(error.object[error.start]):04X} is a lone surrogate") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} may hold only text, numbers, lists and dicts: {first_line(error)}") from None

    if plain.get("role") not in ROLES:
        raise InputError(f"{name}: the role must be one of {', '.join(ROLES)}, not {reprlib.repr(message['role'])}")
    content = plain.get("content", "" if "tool_calls" in plain else None)
    if not (isinstance(content, str) or (isinstance(content, list) and all(map(_is_text_part, content)))):
        raise InputError(
            f'{name}: the content must be a string or a list of {{"type": "text", "text": ...}}, '
            f"not {reprlib.repr(content)}"
        )
    return plain | {"content": content}  # which a tool call may have left out


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def with_joined_parts(message: Message) -> Message:
    """The message with its content as one string."""
    if not isinstance(message.get("content"), list):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A JSON value with every string changed, the keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    if isinstance(value, dict):
        return {change(key): map_strings(change, item) for key, item in value.items()}
    return value
