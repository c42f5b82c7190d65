"""Talk with a chat model: one reply to --prompt, or a conversation in a terminal or from piped lines."""

import argparse
import contextlib
import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from transformer_jax.cli import generate, options, streams
from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.inference.model import Model

Messages = list[dict[str, str]]

GREETING = "Ctrl-C stops a reply, and Ctrl-D ends the conversation."
CUT_SHORT = "The reply was cut short by --max-tokens, or by the end of the model's context."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", type=options.text, metavar="TEXT", help="one message (default: a conversation)")
    parser.add_argument("--system", type=options.text, metavar="TEXT", help="instructions (default: the model's own)")
    generate.add_sampling(parser, default_tokens=512)


def run(args: argparse.Namespace) -> None:
    model = options.load_model(args)
    settings = generate.sampling_settings(args)
    messages = [] if args.system is None else [_message("system", args.system)]
    # The call checks the model and the options at once, before anything is typed, and computes nothing yet.
    model.stream_chat([*messages, _message("user", "")], **settings)

    if args.prompt is not None:
        _print_reply(model, [*messages, _message("user", args.prompt)], settings)
    elif sys.stdin.isatty():
        _converse_in_terminal(model, messages, settings)
    else:
        _converse_by_lines(model, messages, settings)


def _converse_in_terminal(model: "Model", messages: Messages, settings: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):  # Windows has none
        import readline  # noqa: F401  # importing it gives `input` line editing and a history

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a stray byte costs a message, not the conversation
    print(GREETING, file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
        if not line.strip():
            continue
        question = _message("user", line)
        try:
            with _noting_ctrl_c() as is_interrupted:
                reply = _print_reply(model, [*messages, question], settings, is_interrupted)
        except InputError as error:  # the conversation so far stands, so a shorter message may still get a reply
            print(f"error: {error}", file=sys.stderr)
            continue
        messages += [question, _message("assistant", reply)]


def _converse_by_lines(model: "Model", messages: Messages, settings: dict[str, Any]) -> None:
    """Answers each line of stdin with one line, as `generate` does."""
    with streams.output_lines(None, None) as write:
        for lines, where in streams.input_blocks(None, "utf-8"):
            for index, line in enumerate(lines):
                if not line.strip():
                    write([""])
                    continue
                messages.append(_message("user", line))
                try:
                    reply = "".join(_reply_parts(model, messages, settings))
                except InputError as error:
                    raise type(error)(f"{where(index)}: {error}") from None
                write([reply.translate(generate.ESCAPES)])
                messages.append(_message("assistant", reply))


def _print_reply(
    model: "Model", messages: Messages, settings: dict[str, Any], is_interrupted: Callable[[], bool] = lambda: False
) -> str:
    """Prints the reply as it comes, and returns as much as was printed."""
    reply = ""
    for part in _reply_parts(model, messages, settings, end_line=True):
        print(part, end="", flush=True)
        reply += part
        if is_interrupted():
            print()
            break
    return reply


def _reply_parts(model: "Model", messages: Messages, settings: dict[str, Any], end_line: bool = False) -> Iterator[str]:
    from transformer_jax.inference.outputs import text_of

    for output in model.stream_chat(messages, **settings, details=True):
        yield text_of(output)
    if end_line:
        print(flush=True)
    if output.finish_reason == "length_limit":
        print(CUT_SHORT, file=sys.stderr)


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Within the block, a first Ctrl-C is only noted, and a second ends the command as usual."""
    pressed = threading.Event()

    def note(_number: int, _frame: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, note)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, usual)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
