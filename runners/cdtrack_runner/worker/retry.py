"""Calls to PostgreSQL and MLflow that outlast an outage. Each must be safe to repeat."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

import sqlalchemy.exc
import tenacity

from cdtrack.domain.errors import first_line
from cdtrack.tracking.artifacts import StoreDown, StoreRefuses
from cdtrack_runner.worker.timings import spent_on

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

OUTAGES = (sqlalchemy.exc.OperationalError, sqlalchemy.exc.InterfaceError, StoreDown)
# Rights that are missing, or a schema that has moved on. No cell is to blame, and every cell would meet them.
REFUSALS = (sqlalchemy.exc.ProgrammingError, StoreRefuses)
_LONGEST_PAUSE = 5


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
    return tenacity.Retrying(
        sleep=wait,
        retry=tenacity.retry_if_exception_type(OUTAGES),
        wait=tenacity.wait_exponential(0.25, _LONGEST_PAUSE),
        before_sleep=_note,
    )(call)


def _note(state: tenacity.RetryCallState) -> None:
    # The first failure may be only a connection that was closed while idle.
    if state.attempt_number % 60 == 2 and state.outcome and (error := state.outcome.exception()):
        service = "MLflow" if isinstance(error, StoreDown) else "the database"
        log.warning("Waiting for %s: %s.", service, first_line(getattr(error, "orig", error)))
