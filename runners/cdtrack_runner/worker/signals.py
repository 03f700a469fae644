"""Stopping on SIGTERM or Ctrl-C.

The signal raises `Stopped` wherever the worker is, except in a `shielded` block, such as a commit. A few seconds
later an alarm raises it even there, so that a service that hangs cannot keep the worker from stopping.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# Seconds that a stopping worker gets to commit what it has finished. It gets as many again to hand back the rest.
_GRACE_SECONDS = 8
# Seconds that Python gets to end by itself, before `exit_after` ends the process.
_EXIT_SECONDS = 5


class Stopped(KeyboardInterrupt):
    """The worker was told to stop.

    It is a `KeyboardInterrupt`, since libraries let that through and clean up after it.
    """


def exit_after(number: int) -> NoReturn:
    """Ends the process with the exit status for the signal `number`, by force if Python does not end by itself.

    A signal may leave a library's thread half started, and Python would wait for that thread for ever.
    """

    def exit_by_force() -> None:
        threading.main_thread().join()
        time.sleep(_EXIT_SECONDS)
        os._exit(128 + number)

    threading.Thread(target=exit_by_force, name="exit", daemon=True).start()
    sys.exit(128 + number)


class StopSignals:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._shielded = False

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Handles the signals within this block. Python lets only the main thread do so."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {signal.SIGTERM: self._handle, signal.SIGINT: self._handle, signal.SIGALRM: self._on_alarm}
        outer_handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        except Exception:
            self.check()
            raise
        finally:
            if self.signal:
                signal.alarm(0)
            for number, handler in outer_handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _frame: object) -> None:
        # A scheduler may signal every process of a job, more than once.
        if self.signal:
            return
        self.signal = number
        signal.alarm(_GRACE_SECONDS)
        self.check()

    def _on_alarm(self, _number: int, _frame: object) -> None:
        if self.signal:
            # The alarm repeats every second, in case a library swallows `Stopped`.
            signal.alarm(1)
            raise Stopped

    def check(self) -> None:
        """Raises `Stopped` if a signal has come.

        Call it before acting on any error: a library may swallow `Stopped`, or raise another error in its place.
        """
        if self.signal and not self._shielded:
            raise Stopped

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """A signal lets this block finish first, if it does so within a few seconds."""
        self._shielded = True
        if self.signal:
            signal.alarm(_GRACE_SECONDS)
        try:
            yield
        finally:
            self._shielded = False
        self.check()
