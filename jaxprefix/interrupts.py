"""Break into work that takes too long, such as a reward function that hangs.

The work stays on the main thread, where a user's code may set signals of its own. So it is interrupted as by Ctrl-C:
in Python code, or in a call that waits for the system.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Self

__all__ = ["Alarm", "Overdue", "interruptible", "is_main_thread"]

_REPEAT_SECONDS = 0.25  # The work may catch the exception and go on.

_alarms: list["Alarm"] = []
_open_blocks: list[threading.Event] = []  # Each is set once its work has been interrupted.


class Overdue(BaseException):
    """An alarm has rung. Like `KeyboardInterrupt`, this passes through `except Exception`."""


class Alarm:
    """From `seconds` after it is entered until it is left, raises `Overdue` within `interruptible` blocks."""

    def __init__(self, seconds: float) -> None:
        self.has_rung = False
        self._left = threading.Event()
        self._thread = threading.Thread(target=self._ring, args=[seconds], daemon=True)

    def __enter__(self) -> Self:
        # SIGALRM would be cancelled by rewards that bound their own work with it. By default SIGURG is ignored.
        signal.signal(signal.SIGURG, _interrupt)
        self._thread.start()
        _alarms.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _alarms.remove(self)
        self._left.set()

    def _ring(self, seconds: float) -> None:
        while not self._left.wait(seconds):
            self.has_rung = True
            if _open_blocks:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            seconds = _REPEAT_SECONDS


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Mark work that can be abandoned at any point. Off the main thread this does nothing.

    Work that catches `Overdue` and carries on has it raised again at its end, since its result cannot be trusted.
    """
    if not is_main_thread():
        yield
        return
    depth = len(_open_blocks)
    was_interrupted = threading.Event()
    try:
        _open_blocks.append(was_interrupted)
        yield
    finally:
        del _open_blocks[depth:]
    if was_interrupted.is_set():
        raise Overdue


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _interrupt(*_: object) -> None:
    if _open_blocks and any(alarm.has_rung for alarm in _alarms):
        _open_blocks[-1].set()
        raise Overdue
