"""The thread that renews the leases on a worker's cells. When a lease ends, other workers may take the cell back."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Self

import sqlalchemy as sa

from cdtrack.db import queue, workers
from cdtrack.domain.errors import first_line
from cdtrack_runner.worker import retry

log = logging.getLogger(__name__)

_LONGEST_INTERVAL_SECONDS = 5


class Heartbeat:
    """Within its `with` block, a thread renews the leases and reports the worker as alive every few seconds."""

    def __init__(self, database: sa.Engine, worker_id: int, lease: float) -> None:
        self._database, self._worker_id, self._lease = database, worker_id, lease
        self._interval = min(lease / 4, _LONGEST_INTERVAL_SECONDS)
        self._connected_since = self._last_beat = time.monotonic()
        # When the latest renewal began, and the (cell, attempt) pairs that it renewed. They are assigned as one
        # tuple, so that the worker's thread never sees a new time with an old set.
        self._last_renewal: tuple[float, set[tuple[int, int]]] = (0, set())
        self._worker_thread = threading.get_ident()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self.neighbours = 0.0  # the mean number of other busy workers on each of this worker's cores

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(1)

    def connected_for(self) -> float:
        """Seconds for which the heartbeats have reached the database without a gap, such as an outage or a freeze.

        `queue.reap` needs this: after an outage, living workers must have time to renew their leases before they
        lose cells.
        """
        now = time.monotonic()
        return 0 if now - self._last_beat > 3 * self._interval else now - self._connected_since

    def has_lost(self, cells: Sequence[queue.ClaimedCell], claimed_at: float) -> bool:
        """Whether all these cells have been taken from this worker, which a renewal after `claimed_at` would show.

        This only saves wasted work. Each commit checks for itself that the cell is still this worker's.
        """
        began_at, renewed = self._last_renewal
        return began_at > claimed_at and not any((cell.id, cell.attempt) in renewed for cell in cells)

    def _run(self) -> None:
        while not self._stop.wait(self._interval):
            began_at = time.monotonic()
            try:
                self._last_renewal = began_at, queue.renew(self._database, self._worker_id, self._lease)
                self.neighbours = workers.report_alive(
                    self._database, self._worker_id, retry.waiting_for.get(self._worker_thread)
                )
            except Exception as error:
                log.debug("The lease was not renewed: %s", first_line(error))
                self._connected_since = time.monotonic()
                continue
            if not self.connected_for():
                # This is the first beat after a gap.
                self._connected_since = time.monotonic()
            self._last_beat = time.monotonic()
