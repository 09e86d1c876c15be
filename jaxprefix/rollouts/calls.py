"""Run a user's tools and environments side by side, so that one which hangs or crashes ends only its own episode."""

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.interrupts import Alarm, Overdue, interruptible, is_main_thread
from jaxprefix.plugins import describe_error

__all__ = ["Call", "Calls", "Refusal", "Worker", "awaited", "event_loop", "refuse_if_thread_bound"]

# What `signal` and `sqlite3` say to code that is called on another thread than the one it was written for.
_THREAD_BOUND = ("only works in main thread", "can only be used in that same thread")


class Refusal(InputError):
    """A fault in how the run is set up. Raised within a call, it stops the run, and not only the call's episode."""


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The one loop on which all of a user's async code runs, since an async client stays tied to its first loop.

    The loop has a thread of its own, because a notebook already runs a loop on the main thread.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(results: Sequence[Any], timeout: float | None) -> list[concurrent.futures.Future]:
    """Run the coroutines among `results` together, and give a finished future for each result.

    Raises:
        Overdue: They took longer than `timeout` seconds, and have been cancelled.
    """
    futures = [_as_future(result) for result in results]
    try:
        if concurrent.futures.wait(futures, timeout).not_done:
            raise Overdue
    finally:
        for future in futures:
            future.cancel()
    return futures


def _as_future(result: Any) -> concurrent.futures.Future:
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(_without_exit(result), event_loop())
    future: concurrent.futures.Future = concurrent.futures.Future()
    future.set_result(result)
    return future


async def _without_exit(coroutine: Any) -> Any:
    """`SystemExit` would stop the loop, and every later call with it."""
    try:
        return await coroutine
    except SystemExit as error:
        raise asyncio.CancelledError from error


def refuse_if_thread_bound(message: str) -> None:
    """Stop the run if `message` is that of code which needs the main thread. It would fail at every call."""
    if not is_main_thread() and any(sign in message for sign in _THREAD_BOUND):
        raise Refusal(f"A tool or an environment needs the main thread. Set environment_threads=false. ({message})")


class Worker:
    """A thread that runs jobs in order. It ends when the worker is let go, and never keeps the process alive."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue | None = None

    def submit(self, job: Callable[[], None]) -> None:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[self._jobs], daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
        self._jobs.put(job)


def _serve(jobs: queue.SimpleQueue) -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # It may refer to the worker, which could then never be let go.


@dataclasses.dataclass(eq=False)
class Call:
    """A job, and in the end either its `result` or its `failure`.

    Attributes:
        owner: Whatever the caller wants back with the result.
        is_exclusive: Whether the job must not run at the same time as another exclusive one.
        allowance: How many time limits the job gets.
    """

    owner: Any
    worker: Worker
    job: Callable[[], Any]
    is_exclusive: bool = False
    allowance: int = 1
    result: Any = None
    failure: str | None = None
    has_timed_out: bool = False


class Calls:
    """The calls that are under way.

    Args:
        timeout: The most seconds for a call. A thread cannot be stopped, so past it the call is only abandoned.
        threads: Whether calls run on their workers. Otherwise each runs here, as it is submitted.
    """

    def __init__(self, timeout: float | None, *, threads: bool) -> None:
        if timeout and not threads and not is_main_thread():
            raise UnsupportedError("environment_timeout needs environment_threads, or jp.train on the main thread.")
        self._timeout = timeout or math.inf
        self._threads = threads
        self._deadlines: dict[Call, float] = {}
        self._exclusive = collections.deque[Call]()  # Only the first of these is running.
        self._returned: queue.SimpleQueue = queue.SimpleQueue()

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    def submit(self, call: Call) -> None:
        if call.is_exclusive:
            self._exclusive.append(call)
        if not call.is_exclusive or len(self._exclusive) == 1:
            self._start(call)

    def collect(self, patience: float = math.inf) -> list[Call]:
        """Wait until a call has ended, and for at most `patience` seconds more for the others. Give those that have."""
        ended: list[Call] = []
        leave_at = math.inf
        while self._deadlines:
            call = self._next_ended(leave_at)
            if call is None:
                break
            leave_at = min(leave_at, time.monotonic() + patience)
            ended.append(call)
            del self._deadlines[call]
            if call.is_exclusive:
                self._exclusive.popleft()
                if self._exclusive:
                    self._start(self._exclusive[0])
        return ended

    def _next_ended(self, leave_at: float) -> Call | None:
        """Wait for a call to return or to run out of time. None if neither happens before `leave_at`."""
        while True:
            first_due = next(iter(self._deadlines))
            if self._returned.empty():
                first_due = min(self._deadlines, key=self._deadlines.__getitem__)
            seconds = min(leave_at, self._deadlines[first_due]) - time.monotonic()
            try:
                call, ended_at, result, error = self._returned.get(
                    timeout=None if seconds == math.inf else max(seconds, 0)
                )
            except queue.Empty:
                return self._timed_out(first_due) if self._deadlines[first_due] <= leave_at else None
            if call not in self._deadlines:
                continue  # It was abandoned.
            if ended_at > self._deadlines[call] or isinstance(error, Overdue):
                return self._timed_out(call)
            if isinstance(error, Refusal):
                raise error
            call.result = result
            call.failure = error and f"The environment raised {describe_error(error)}"
            return call

    def _timed_out(self, call: Call) -> Call:
        call.failure = f"A call took longer than environment_timeout={self._timeout:g} seconds."
        call.has_timed_out = True
        return call

    def _start(self, call: Call) -> None:
        seconds = call.allowance * self._timeout
        self._deadlines[call] = time.monotonic() + seconds
        if self._threads:
            call.worker.submit(functools.partial(self._run, call, BaseException))
            return
        alarm = Alarm(seconds) if seconds < math.inf else contextlib.nullcontext()
        try:
            with alarm, interruptible():
                self._run(call, (Exception, SystemExit))
        except Overdue as error:
            if time.monotonic() < self._deadlines[call]:
                raise  # The run itself is being stopped.
            self._returned.put((call, time.monotonic(), None, error))

    def _run(self, call: Call, caught: Any) -> None:
        result = None
        failure = None
        try:
            try:
                result = call.job()
            except Exception as error:
                refuse_if_thread_bound(str(error))
                raise
        except caught as error:
            failure = error
        self._returned.put((call, time.monotonic(), result, failure))
