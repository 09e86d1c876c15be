"""Interrupt work that takes too long, such as a reward function that hangs.

The work stays on the main thread, because only there can a user's code set signal handlers of its own. A timer thread
interrupts it with a signal, as Ctrl-C would. So the work can be interrupted in Python code or in a blocking system
call, but not in the middle of a long computation in C.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Self

__all__ = ["Alarm", "Overdue", "interruptible", "is_main_thread"]

# The work may catch the exception and continue, so an alarm keeps ringing at this interval.
_REPEAT_SECONDS = 0.25

_alarms: list["Alarm"] = []
# There is one event for each open `interruptible` block, innermost last. It is set when that block is interrupted.
_open_blocks: list[threading.Event] = []


class Overdue(BaseException):
    """Raised in work that an `Alarm` interrupts. Like `KeyboardInterrupt`, it passes through `except Exception`."""


class Alarm:
    """A context manager that sets a time limit.

    From `seconds` after the alarm is entered until it is exited, `Overdue` is raised in any `interruptible` block.
    """

    def __init__(self, seconds: float) -> None:
        self.has_rung = False
        self._exited = threading.Event()
        self._thread = threading.Thread(target=self._ring, args=[seconds], daemon=True)

    def __enter__(self) -> Self:
        # A reward function that limits its own time with SIGALRM would replace a handler for that signal. SIGURG is
        # rarely used, and is ignored by default.
        signal.signal(signal.SIGURG, _interrupt)
        self._thread.start()
        _alarms.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _alarms.remove(self)
        self._exited.set()

    def _ring(self, seconds: float) -> None:
        while not self._exited.wait(seconds):
            self.has_rung = True
            if _open_blocks:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            seconds = _REPEAT_SECONDS


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Mark work that can be abandoned at any point. Off the main thread this does nothing.

    If the work catches `Overdue` and continues, its result cannot be trusted, so the block raises `Overdue` at its end.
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
        # A signal can arrive before the append, or in an inner block's cleanup, so a plain `pop` would not be safe.
        del _open_blocks[depth:]
    if was_interrupted.is_set():
        raise Overdue


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _interrupt(*_: object) -> None:
    """Handle SIGURG. The signal may be late or come from elsewhere, so check that an active alarm has rung."""
    if _open_blocks and any(alarm.has_rung for alarm in _alarms):
        _open_blocks[-1].set()
        raise Overdue
