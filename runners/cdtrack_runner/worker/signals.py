"""Stopping on SIGTERM or Ctrl-C."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# Seconds that a stopping worker has to commit what it has finished, and again to hand back the rest.
_GRACE = 8
_EXIT_SECONDS = 5


class Stopped(KeyboardInterrupt):
    """A KeyboardInterrupt, since libraries let that through and clean up after it."""


def exit_after(number: int) -> NoReturn:
    """Ends the process, even if the signal cut short the start of a library's thread, which Python would wait for."""

    def insist() -> None:
        threading.main_thread().join()
        time.sleep(_EXIT_SECONDS)
        os._exit(128 + number)

    threading.Thread(target=insist, name="exit", daemon=True).start()
    sys.exit(128 + number)


class StopSignals:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._shielded = False

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {signal.SIGTERM: self._handle, signal.SIGINT: self._handle, signal.SIGALRM: self._give_up}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        except Exception:
            self.check()
            raise
        finally:
            if self.signal:
                signal.alarm(0)
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _frame: object) -> None:
        # A scheduler may signal every process of a job, more than once.
        if self.signal:
            return
        self.signal = number
        signal.alarm(_GRACE)
        self.check()

    def _give_up(self, _number: int, _frame: object) -> None:
        if self.signal:
            signal.alarm(1)
            raise Stopped

    def check(self) -> None:
        """Call it before acting on any error: a library may swallow `Stopped`, or raise another error in its place."""
        if self.signal and not self._shielded:
            raise Stopped

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """A signal lets this block finish first, if it does so within a few seconds."""
        self._shielded = True
        if self.signal:
            signal.alarm(_GRACE)
        try:
            yield
        finally:
            self._shielded = False
        self.check()
