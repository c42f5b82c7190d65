"""A Ctrl-C that nothing can swallow."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

REPEAT_SECONDS = 0.02
CLEANUP_SECONDS = 3  # after this long, even code that is handling the interrupt is interrupted


@contextlib.contextmanager
def stopping_at_ctrl_c() -> Iterator[None]:
    """Makes the block end in a KeyboardInterrupt after a Ctrl-C, whatever the code in it does.

    Python drops an exception that is raised in a finalizer or in a garbage collector's callback, of which JAX has one,
    and some libraries turn it into an error of their own. So it is raised again and again until it gets through.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed_at: float | None = None
    has_ended = False

    def repeat() -> None:
        while not has_ended:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(REPEAT_SECONDS)

    repeater = threading.Timer(REPEAT_SECONDS, repeat)
    repeater.daemon = True

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal pressed_at
        if pressed_at is None:
            pressed_at = time.monotonic()
            if not has_ended:
                repeater.start()
        is_cleaning_up = isinstance(sys.exception(), KeyboardInterrupt | GeneratorExit)
        may_finish_cleanup = is_cleaning_up and time.monotonic() < pressed_at + CLEANUP_SECONDS
        if not has_ended and not may_finish_cleanup:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        has_ended = True
        if repeater.is_alive():
            repeater.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed_at is not None:
            raise KeyboardInterrupt
