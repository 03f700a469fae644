"""The thread that keeps a worker's leases."""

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

_LONGEST_INTERVAL = 5


class Heartbeat:
    def __init__(self, database: sa.Engine, worker_id: int, lease: float) -> None:
        self._database, self._worker_id, self._lease = database, worker_id, lease
        self._interval = min(lease / 4, _LONGEST_INTERVAL)
        self._in_touch_since = self._last_beat = time.monotonic()
        self._renewed: tuple[float, set[tuple[int, int]]] = (0, set())
        self._owner = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self.neighbours = 0  # busy workers on the same device

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(1)

    def connected_for(self) -> float:
        """Seconds for which this worker has been awake and in touch with the database."""
        now = time.monotonic()
        return 0 if now - self._last_beat > 3 * self._interval else now - self._in_touch_since

    def has_lost(self, cells: Sequence[queue.ClaimedCell], claimed_at: float) -> bool:
        """Whether none of these is still the worker's. It only saves work: a commit checks for itself."""
        asked_at, held = self._renewed
        return asked_at > claimed_at and not any((cell.id, cell.attempt) in held for cell in cells)

    def _run(self) -> None:
        while not self._done.wait(self._interval):
            asked_at = time.monotonic()
            try:
                self._renewed = asked_at, queue.renew(self._database, self._worker_id, self._lease)
                self.neighbours = workers.report_alive(
                    self._database, self._worker_id, retry.waiting_for.get(self._owner)
                )
            except Exception as error:
                log.debug("The lease was not renewed: %s", first_line(error))
                self._in_touch_since = time.monotonic()
                continue
            if not self.connected_for():
                self._in_touch_since = time.monotonic()
            self._last_beat = time.monotonic()
