"""The worker: claim, compute, commit, and again."""

import gc
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from cdtrack import artifacts
from cdtrack.db import cells as cell_rows
from cdtrack.db import queue, steering, stores, workers
from cdtrack_runner.engine.loading import Trust
from cdtrack_runner.worker import device, lineage, weights
from cdtrack_runner.worker.bench import Bench
from cdtrack_runner.worker.claim import Claim, LeaseLost
from cdtrack_runner.worker.commons import Commons
from cdtrack_runner.worker.delivery import Delivery, Finished
from cdtrack_runner.worker.display import Display
from cdtrack_runner.worker.downloads import DEFAULT_BUDGET, Downloads
from cdtrack_runner.worker.lease import Heartbeat
from cdtrack_runner.worker.services import OUTAGES, database, mlflow, wait
from cdtrack_runner.worker.stopping import Stopped, Stopping
from cdtrack_runner.worker.timesheet import Timesheet, spent_on

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_SWEEP_SECONDS = 60
# A mount or the network may come back, or a GPU be freed. Each further refusal lasts four times as long.
_FIRST_REFUSAL_SECONDS = 60
_LONGEST_REFUSAL_SECONDS = 1800


@dataclass(frozen=True)
class Options:
    device: str | None = None
    study: str | None = None
    drain: bool = False
    max_cells: int | None = None
    lease: float = 60
    memory: int | None = None  # bytes
    disk: int = DEFAULT_BUDGET  # bytes of downloaded checkpoints
    trust_remote_code: bool = False
    trust_pickles: bool = False


@dataclass(frozen=True)
class Shift:
    """How a worker's time went, and how it ended."""

    worker_id: int | None  # None if it was stopped before it could start
    done: int
    drained: bool  # rather than stopped by a signal or by `max_cells`
    signal: int | None
    seconds: Mapping[str, float]  # under each of timesheet.KINDS; they add up to the whole
    stages: Mapping[str, float]  # the seconds of computing, by the stage last told to `progress`
    loads: Sequence[str]  # the checkpoints that it loaded, in order


def work(engine: sa.Engine, options: Options) -> Shift:
    return _Worker(engine, options).run()


class _Worker:
    def __init__(self, engine: sa.Engine, options: Options) -> None:
        self._engine, self._options = engine, options
        self._timesheet = Timesheet()
        self._device = device.choose(options.device)
        with engine.connect() as connection:
            self._study_id = steering.study_id(connection, options.study) if options.study else None
        self._display, self._stopping, self._downloads = Display(), Stopping(), Downloads(options.disk)
        allowance = weights.Allowance(
            Trust(options.trust_remote_code, options.trust_pickles),
            self._downloads,
            options.memory or device.default_memory(self._device),
        )
        self._bench = Bench(engine, self._device, allowance, self._progress, self._look_ahead)
        self._refused: dict[str, tuple[float, float]] = {}  # since when, and for how long
        self._store_history: list[stores.Address] | None = None
        self._current: tuple[Claim, float] | None = None
        self._loads: list[str] = []
        self._id = self._taken = self._done = 0
        self._swept_at = -float("inf")

    def run(self) -> Shift:
        drained = False
        with suppress(Stopped), ExitStack() as stack:
            stack.enter_context(self._timesheet.kept())
            stack.enter_context(self._stopping.on_signals())
            self._follow_store()
            # The libraries' objects would make each collection take a third of a second.
            gc.freeze()
            stack.callback(gc.unfreeze)
            name, lease = device.describe(self._device), self._options.lease
            self._id = database(workers.register, self._engine, name, device.versions(), lease)
            self._heartbeat = stack.enter_context(Heartbeat(self._engine, self._id, lease))
            stack.enter_context(self._display)
            stack.callback(self._leave)
            self._display.line(f"Worker {self._id} is ready on {name}.")
            drained = self._loop()
        sheet, signal = self._timesheet, self._stopping.signal
        return Shift(
            self._id or None, self._done, drained, signal, sheet.seconds, dict(sheet.stages), self._loads
        )

    def _loop(self) -> bool:
        busy = False
        while self._may_take():
            self._stopping.check()
            if cells := database(self._claim):
                self._run(cells)
            elif self._options.drain and not database(queue.has_work, self._engine, self._scope()):
                self._sweep(now=True)
                return True
            else:
                self._sweep(now=busy)
                self._display.stage("waiting for cells", 0, 0)
                wait(min(_POLL_SECONDS, self._options.lease / 4))
            self._sweep()
            busy = bool(cells)
        self._sweep(now=True)
        return False

    def _may_take(self) -> int:
        most = self._options.max_cells
        return queue.GROUP_SIZE if most is None else min(queue.GROUP_SIZE, most - self._taken)

    def _scope(self) -> queue.Scope:
        now, drain = time.monotonic(), self._options.drain
        refused = [one for one, (since, length) in self._refused.items() if drain or now < since + length]
        return queue.Scope(self._study_id, refused)

    def _claim(self) -> list[queue.Cell]:
        # If the answer to an earlier claim was lost on its way, those cells are ours without our knowing.
        queue.release(self._engine, self._id, "preempted")
        if reaped := queue.reap(self._engine, self._heartbeat.connected_for()):
            self._display.line(f"Took back {reaped} cells whose lease had ended.")
        return queue.claim(
            self._engine, self._id, self._options.lease, self._scope(), self._bench.loaded, self._may_take()
        )

    def _follow_store(self) -> None:
        """The first `enqueue` or `db mlflow` may name the store after this worker has started."""

        def look() -> tuple[list[stores.Address], stores.Address | None]:
            with self._engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                history = stores.history(connection)
                return history, stores.for_writing(connection) if history else None

        history, address = database(look)
        if address is None or history == self._store_history:
            return
        store = artifacts.Store(address)
        mlflow(store.prepare)
        self._commons = Commons(self._engine, store, artifacts.Archive(history), self._bench, self._progress)
        self._delivery = Delivery(self._engine, store)
        self._store_history = history

    def _run(self, cells: list[queue.Cell]) -> None:
        self._follow_store()
        places = database(cell_rows.places, self._engine, [cell.id for cell in cells])
        place = places[cells[0].id]
        what = "transfer" if cells[0].objective == "transfer" else place["checkpoint"]
        self._display.line(f"{place['model']}, {what}: took {len(cells)} cells.")
        self._taken += len(cells)
        claim = Claim(
            self._engine, self._commons, cells, partial(self._deliver, places), self._decline, self._stopping
        )
        self._current = claim, time.monotonic()
        self._timesheet.begin_stage("preparing")
        try:
            claim.run()
        except LeaseLost:
            log.warning("The lease on %d cells ended, and they went back to the queue.", len(claim.open))
        self._current = None

    def _look_ahead(self, loaded: str) -> None:
        self._loads.append(loaded)
        if self._may_take() and (
            ahead := database(queue.reserve_next, self._engine, self._id, self._scope(), loaded)
        ):
            weights.fetch_ahead(self._engine, ahead, self._downloads)
        else:
            self._downloads.let_go()

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._stopping.check()
        if self._current and self._heartbeat.has_lost(self._current[0].open, self._current[1]):
            raise LeaseLost
        device.share_cores(self._heartbeat.neighbours)
        self._timesheet.begin_stage(stage)
        self._display.stage(stage, done, total)

    def _deliver(self, places: Mapping[int, dict[str, Any]], finished: Sequence[Finished]) -> None:
        with self._stopping.shielded():
            before = self._done
            for kept in self._delivery.deliver(finished, places):
                self._done += kept
            committed = self._done - before
            layers = ", ".join(map(str, sorted({one.cell.layer for one in finished})))
            self._display.line(f"  layer {layers}: {committed} done, {self._done} in all.")
            if committed < len(finished):
                log.warning("Dropped %d results whose lease had ended.", len(finished) - committed)

    def _decline(self, cells: Sequence[queue.Cell], cause: weights.CannotRunHere) -> None:
        log.warning("Leaving %d cells to other workers. %s", len(cells), cause)
        _, before = self._refused.get(cause.checkpoint_id, (0, _FIRST_REFUSAL_SECONDS / 4))
        self._refused[cause.checkpoint_id] = time.monotonic(), min(4 * before, _LONGEST_REFUSAL_SECONDS)
        self._taken -= len(cells)
        database(workers.refuse, self._engine, self._id, cause.checkpoint_id, str(cause))
        database(queue.release, self._engine, self._id, "declined", cells, str(cause))

    def _sweep(self, now: bool = False) -> None:
        if not now and time.monotonic() - self._swept_at < _SWEEP_SECONDS:
            return
        self._follow_store()
        if self._store_history:
            self._delivery.close_abandoned_runs()
            lineage.match_missing(
                self._engine, self._study_id, self._commons.dictionary_by_id, self._progress, self._stopping
            )
        self._swept_at = time.monotonic()

    def _leave(self) -> None:
        """Tried once. If the database is down, the cells return when their lease ends."""
        self._downloads.let_go()
        with suppress(Stopped, *OUTAGES), self._stopping.shielded(), spent_on("database"):
            if returned := queue.release(self._engine, self._id, "preempted"):
                self._display.line(f"Handed back {returned} cells.")
            workers.report_stopped(self._engine, self._id)
