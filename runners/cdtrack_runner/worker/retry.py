"""Waiting for PostgreSQL or MLflow while it is down, by repeating a call until it works. The call must be safe to repeat."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

import psycopg
import sqlalchemy as sa
import tenacity

from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.tracking.errors import StoreDown, StoreRefuses
from cdtrack_runner.worker.timings import spent_on

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, StoreDown)
# Errors that end the worker, such as missing rights or a schema that has been upgraded. No cell is to blame for them.
REFUSALS = (sa.exc.ProgrammingError, StoreRefuses)
_LONGEST_PAUSE_SECONDS = 5
# A call that fails while its service answers others is given up after this many tries in a row.
_FEWEST_TRIES = 5
# For MLflow, those tries must also span this many seconds. A server that has lost its own disk or bucket fails only
# uploads, and may recover.
LONGEST_REFUSAL = 1800

# For each waiting thread's id: the service that it waits for, and why. The heartbeat reports this for `cdtrack status`.
waiting_for: dict[int, str] = {}


def patient(engine: sa.Engine) -> sa.Engine:
    """The same database, on which `db.statement.execute` repeats each statement until the server answers."""
    return engine.execution_options(retry=database)


def database(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `call` until PostgreSQL answers it."""
    with spent_on("database"):
        return _until_it_works(partial(call, *args, **kwargs))


def mlflow(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `call` until MLflow answers it."""
    with spent_on("MLflow"):
        return _until_it_works(partial(call, *args, **kwargs))


def wait(seconds: float) -> None:
    with spent_on("waiting"):
        time.sleep(seconds)


def _until_it_works(call: Callable[[], T]) -> T:
    # The times of the latest unbroken series of tries in which this call failed although its service was up.
    failed_alone_at: list[float] = []

    def before_sleep(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        assert error
        service, patience = (
            ("MLflow", LONGEST_REFUSAL) if isinstance(error, StoreDown) else ("the database", 0)
        )
        cause = first_line(getattr(error, "orig", error))
        if _service_is_up(error):
            failed_alone_at.append(time.monotonic())
        else:
            failed_alone_at.clear()
        if len(failed_alone_at) >= _FEWEST_TRIES and failed_alone_at[-1] - failed_alone_at[0] >= patience:
            raise CdtrackError(
                f"One call to {service} keeps failing, though others work: {cause}."
            ) from error
        # The first failure is not reported, since it may be only a connection that was closed while idle.
        if state.attempt_number >= 2:
            waiting_for[threading.get_ident()] = f"{service}: {cause}"
        # After that the log gets a line about every five minutes.
        if state.attempt_number % 60 == 2:
            log.warning("Waiting for %s: %s.", service, cause)

    try:
        return tenacity.Retrying(
            sleep=wait,
            retry=tenacity.retry_if_exception_type(OUTAGES),
            wait=tenacity.wait_exponential(0.25, _LONGEST_PAUSE_SECONDS),
            before_sleep=before_sleep,
        )(call)
    finally:
        waiting_for.pop(threading.get_ident(), None)


def _service_is_up(error: BaseException) -> bool:
    """Whether the service works, although this call failed.

    PostgreSQL is up if it cancelled the statement itself, as after `statement_timeout`. MLflow is up if it answers
    another request.
    """
    if isinstance(error, StoreDown):
        return bool(error.store_answers and error.store_answers())
    return isinstance(getattr(error, "orig", None), psycopg.errors.QueryCanceled)
