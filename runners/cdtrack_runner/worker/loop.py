"""The worker: claim, compute, commit, and again."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from cdtrack import artifacts
from cdtrack.db import cells as cell_rows
from cdtrack.db import queue, steering, stores, workers
from cdtrack_runner.worker import device, lineage
from cdtrack_runner.worker.claim import Claim, Finished, LeaseLost
from cdtrack_runner.worker.commons import Commons
from cdtrack_runner.worker.delivery import Delivery
from cdtrack_runner.worker.display import Display
from cdtrack_runner.worker.lease import Heartbeat
from cdtrack_runner.worker.stopping import OUTAGES, Stopped, Stopping, patiently
from cdtrack_runner.worker.weights import CannotRunHere

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_SWEEP_SECONDS = 60
# A mount may come back, or a GPU be freed.
_REFUSAL_SECONDS = 1800


@dataclass(frozen=True)
class Options:
    device: str | None = None
    study: str | None = None
    drain: bool = False
    max_cells: int | None = None
    lease: float = 60
    memory: int | None = None  # bytes


@dataclass(frozen=True)
class Shift:
    """How a worker's time ended."""

    worker_id: int
    done: int
    drained: bool  # rather than stopped by a signal or by `max_cells`
    signal: int | None


def work(engine: sa.Engine, options: Options) -> Shift:
    return _Worker(engine, options).run()


class _Worker:
    def __init__(self, engine: sa.Engine, options: Options) -> None:
        self._engine, self._options = engine, options
        self._device = device.choose(options.device)
        with engine.connect() as connection:
            self._study_id = steering.study_id(connection, options.study) if options.study else None
        self._display, self._stopping = Display(), Stopping()
        self._refused: dict[str, float] = {}
        self._store_history: list[stores.Address] | None = None
        self._current: tuple[Claim, float] | None = None
        self._taken = self._done = 0
        self._swept_at = -float("inf")

    def run(self) -> Shift:
        self._follow_store()
        name = device.describe(self._device)
        self._id = workers.register(self._engine, name, device.versions(), self._options.lease)
        self._heartbeat = Heartbeat(self._engine, self._id, self._options.lease)
        self._display.line(f"Worker {self._id} is ready on {name}.")
        drained = False
        with self._stopping.on_signals(), self._heartbeat, self._display:
            try:
                drained = self._loop()
            except Stopped:
                self._display.line("Stopping.")
            finally:
                self._leave()
        return Shift(self._id, self._done, drained, self._stopping.signal)

    def _loop(self) -> bool:
        while self._options.max_cells is None or self._taken < self._options.max_cells:
            self._stopping.check()
            if cells := patiently(self._claim):
                self._run(cells)
            elif self._options.drain and not patiently(queue.has_work, self._engine, self._scope()):
                self._sweep(now=True)
                return True
            else:
                self._display.stage("waiting for cells", 0, 0)
                time.sleep(min(_POLL_SECONDS, self._options.lease / 4))
            self._sweep()
        return False

    def _scope(self) -> queue.Scope:
        recent = time.monotonic() - _REFUSAL_SECONDS
        return queue.Scope(
            self._study_id, [one for one, at in self._refused.items() if self._options.drain or at > recent]
        )

    def _claim(self) -> list[queue.Cell]:
        # If the answer to an earlier claim was lost on its way, those cells are ours without our knowing.
        queue.release(self._engine, self._id, "preempted")
        if reaped := queue.reap(self._engine, self._heartbeat.connected_for()):
            self._display.line(f"Took back {reaped} cells whose lease had ended.")
        limit = min(
            queue.GROUP_SIZE, (self._options.max_cells or queue.GROUP_SIZE + self._taken) - self._taken
        )
        loaded = self._commons.bench.loaded if self._store_history else None
        cells = queue.claim(self._engine, self._id, self._options.lease, self._scope(), loaded, limit)
        if cells:
            self._follow_store()
        return cells

    def _follow_store(self) -> None:
        """The first `enqueue` or `db mlflow` may name the store after this worker has started."""
        with self._engine.connect() as connection:
            history = stores.history(connection)
            if not history or history == self._store_history:
                return
            store = artifacts.Store(stores.for_writing(connection))
        patiently(store.prepare)
        memory = self._options.memory or device.default_memory(self._device)
        self._commons = Commons(
            self._engine, store, artifacts.Archive(history), self._device, memory, self._progress
        )
        self._delivery = Delivery(self._engine, store)
        self._store_history = history

    def _run(self, cells: list[queue.Cell]) -> None:
        place = patiently(cell_rows.coordinates, self._engine, cells[0].id)
        what = "transfer" if cells[0].objective == "transfer" else place["checkpoint"]
        self._display.line(f"{place['model']}, {what}: took {len(cells)} cells.")
        self._taken += len(cells)
        claim = Claim(self._engine, self._commons, cells, self._deliver, self._decline)
        self._current = claim, time.monotonic()
        try:
            claim.run()
        except LeaseLost:
            log.warning("The lease on %d cells ended, and they went back to the queue.", len(claim.open))
        self._current = None

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._stopping.check()
        if self._current and self._heartbeat.has_lost(self._current[0].open, self._current[1]):
            raise LeaseLost
        device.share_cores(self._heartbeat.neighbours)
        self._display.stage(stage, done, total)

    def _deliver(self, finished: Finished) -> None:
        with self._stopping.shielded():
            committed = 0
            for one in finished:
                kept = self._delivery.deliver(*one)
                committed, self._done = committed + kept, self._done + kept
            layers = ", ".join(map(str, sorted({cell.layer for cell, _, _ in finished})))
            self._display.line(f"  layer {layers}: {committed} done, {self._done} in all.")
            if committed < len(finished):
                log.warning("Dropped %d results whose lease had ended.", len(finished) - committed)

    def _decline(self, cells: Sequence[queue.Cell], cause: CannotRunHere) -> None:
        log.warning("Leaving %d cells to other workers. %s", len(cells), cause)
        self._refused[cause.checkpoint_id] = time.monotonic()
        self._taken -= len(cells)
        patiently(workers.refuse, self._engine, self._id, cause.checkpoint_id, str(cause))
        patiently(queue.release, self._engine, self._id, "declined", cells, str(cause))

    def _sweep(self, now: bool = False) -> None:
        if self._store_history and (now or time.monotonic() - self._swept_at > _SWEEP_SECONDS):
            patiently(self._delivery.close_abandoned_runs)
            lineage.match_missing(
                self._engine, self._study_id, self._commons.dictionary_by_id, self._progress
            )
            self._swept_at = time.monotonic()

    def _leave(self) -> None:
        """Tried once. If the database is down, the cells return when their lease ends."""
        with suppress(Stopped, *OUTAGES), self._stopping.shielded():
            if returned := queue.release(self._engine, self._id, "preempted"):
                self._display.line(f"Handed back {returned} cells.")
            workers.report_stopped(self._engine, self._id)
