"""Calls to PostgreSQL and MLflow that outlast an outage. Each must be safe to repeat."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

import psycopg
import sqlalchemy.exc
import tenacity

from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.tracking.artifacts import StoreDown, StoreRefuses
from cdtrack_runner.worker.timings import spent_on

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

OUTAGES = (sqlalchemy.exc.OperationalError, sqlalchemy.exc.InterfaceError, StoreDown)
# Rights that are missing, or a schema that has moved on. No cell is to blame, and every cell would meet them.
REFUSALS = (sqlalchemy.exc.ProgrammingError, StoreRefuses)
_LONGEST_PAUSE = 5
_FEWEST_TRIES = 5
# In seconds. A server whose own disk or bucket is away answers all calls but uploads, and deserves some patience.
LONGEST_REFUSAL = 1800

# By thread: the service that it waits for, and why.
waiting_for: dict[int, str] = {}


def database(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    with spent_on("database"):
        return _patiently(partial(call, *args, **kwargs))


def mlflow(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    with spent_on("MLflow"):
        return _patiently(partial(call, *args, **kwargs))


def wait(seconds: float) -> None:
    with spent_on("waiting"):
        time.sleep(seconds)


def _patiently(call: Callable[[], T]) -> T:
    own: list[float] = []  # the times of the latest failures, as far as they were this call's own

    def before_sleep(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        assert error
        service, patience = (
            ("MLflow", LONGEST_REFUSAL) if isinstance(error, StoreDown) else ("the database", 0)
        )
        cause = first_line(getattr(error, "orig", error))
        own[:] = [*own, time.monotonic()] if _is_own(error) else []
        if len(own) >= _FEWEST_TRIES and own[-1] - own[0] >= patience:
            raise CdtrackError(
                f"One call to {service} keeps failing, though others work: {cause}."
            ) from error
        # The first failure may be only a connection that was closed while idle.
        if state.attempt_number >= 2:
            waiting_for[threading.get_ident()] = f"{service}: {cause}"
        if state.attempt_number % 60 == 2:
            log.warning("Waiting for %s: %s.", service, cause)

    try:
        return tenacity.Retrying(
            sleep=wait,
            retry=tenacity.retry_if_exception_type(OUTAGES),
            wait=tenacity.wait_exponential(0.25, _LONGEST_PAUSE),
            before_sleep=before_sleep,
        )(call)
    finally:
        waiting_for.pop(threading.get_ident(), None)


def _is_own(error: BaseException) -> bool:
    """Whether the service is up, and fails this call alone."""
    if isinstance(error, StoreDown):
        return bool(error.store_answers and error.store_answers())
    return isinstance(getattr(error, "orig", None), psycopg.errors.QueryCanceled)
