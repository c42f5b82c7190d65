"""A chat template: a Jinja program that comes with a model and writes a conversation as one text.

It is someone else's code, so it runs in Jinja's sandbox. It is offered what transformers offers templates.
"""

import datetime
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from transformer_jax.errors import InputError, first_line
from transformer_jax.tokenizers.chat.messages import Message


class ChatTemplate:
    """A compiled template.

    Args:
        source: Its Jinja text.
        special_tokens: The variables that spell the special tokens, such as `bos_token`.
    """

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the model's chat template is damaged at line {error.lineno}: {error.message}") from None
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Message], opens_reply: bool, now: datetime.datetime) -> str:
        """The text of the conversation. With `opens_reply` it ends with the start of the assistant's next turn."""
        try:
            return self._template.render(
                self._special_tokens,
                messages=messages,
                add_generation_prompt=opens_reply,
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=now.strftime,
            )
        except InputError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(f"the model's chat template fails on this conversation ({reason})") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}`, which some templates put around a reply. Turns are found without it, so it adds nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {reason}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Plain JSON. Jinja's own filter is made for HTML, and escapes `<` and `'`."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
