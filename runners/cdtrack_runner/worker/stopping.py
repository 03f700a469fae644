"""Stopping on SIGTERM or Ctrl-C, and waiting out a service that is down."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import sqlalchemy.exc
import tenacity

from cdtrack.artifacts import StoreDown
from cdtrack.errors import first_line

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

OUTAGES = (sqlalchemy.exc.OperationalError, sqlalchemy.exc.InterfaceError, StoreDown)
_LONGEST_PAUSE = 5
# Seconds that a stopping worker has to commit what it has finished.
_GRACE = 8


class Stopped(KeyboardInterrupt):
    """A KeyboardInterrupt, since libraries let that through and clean up after it."""


class Stopping:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._shielded = False

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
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
        if not self._shielded:
            raise Stopped
        signal.signal(signal.SIGALRM, self._give_up)
        signal.alarm(_GRACE)

    def _give_up(self, _number: int, _frame: object) -> None:
        if self._shielded:
            raise Stopped

    def check(self) -> None:
        """For the case that a library swallowed the exception."""
        if self.signal and not self._shielded:
            raise Stopped

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """A signal lets this block finish first, if it does so within a few seconds."""
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False
        self.check()


def patiently(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Waits for PostgreSQL or MLflow for as long as it takes. The call must be safe to repeat."""

    def note(state: tenacity.RetryCallState) -> None:
        if state.attempt_number % 60 == 1 and state.outcome and (error := state.outcome.exception()):
            service = "MLflow" if isinstance(error, StoreDown) else "the database"
            log.warning("Waiting for %s: %s.", service, first_line(getattr(error, "orig", error)))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OUTAGES),
        wait=tenacity.wait_exponential(0.25, _LONGEST_PAUSE),
        before_sleep=note,
    )(call, *args, **kwargs)
