"""The worker's main loop: claim a group of cells, compute it, and repeat. Start reading at `_Worker._loop`."""

import gc
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from cdtrack.db import cells as cell_rows
from cdtrack.db import control, queue, searches, stores, workers
from cdtrack.db.queue import ClaimedCell
from cdtrack.domain import capabilities
from cdtrack.domain.axes import unusual_axes
from cdtrack.domain.cells import BEHAVIOUR
from cdtrack.domain.store import Address
from cdtrack.study.search.advance import advance
from cdtrack_runner.engine.model.loading import Trust
from cdtrack_runner.pipeline.errors import CannotRunHere
from cdtrack_runner.pipeline.group import Finished
from cdtrack_runner.pipeline.model_cache import ModelCache
from cdtrack_runner.worker import device, lineage, lost_files, missing_effects, plug_ins, retry, weights
from cdtrack_runner.worker.checkpoints import EnqueuedCheckpoints
from cdtrack_runner.worker.claim import Claim, LeaseLost, Superseded
from cdtrack_runner.worker.display import Display
from cdtrack_runner.worker.downloads import DEFAULT_DISK, Downloads
from cdtrack_runner.worker.files import Files
from cdtrack_runner.worker.lease import Heartbeat
from cdtrack_runner.worker.publisher import Publisher
from cdtrack_runner.worker.signals import Stopped, StopSignals
from cdtrack_runner.worker.store import DatabaseStore
from cdtrack_runner.worker.timings import Timings, spent_on

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
# How often a worker tidies up, and how often an idle one looks for lost files and missing effects.
_CHORE_SECONDS = 60
# A declined checkpoint is tried again, since a disk or the network may come back, or a GPU be freed.
# Each further pause lasts four times as long.
_FIRST_PAUSE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 1800


@dataclass(frozen=True)
class Options:
    device: str | None = None
    study: str | None = None
    drain: bool = False  # whether to exit when no cell is left
    max_cells: int | None = None
    lease: float = 60  # seconds
    memory: int | None = None  # bytes
    disk: int = DEFAULT_DISK  # bytes of downloaded checkpoints
    trust_remote_code: bool = False
    trust_pickles: bool = False
    group_size: int = queue.GROUP_SIZE  # the most cells to claim at once
    workers_on_device: int = 1  # workers that start together, and divide the device's free memory


@dataclass(frozen=True)
class WorkSummary:
    """How a worker's time went, and how it ended."""

    worker_id: int | None  # None if it was stopped before it could start
    done: int  # cells
    drained: bool  # whether it ran out of cells, rather than being stopped by a signal or by `max_cells`
    signal: int | None
    seconds: Mapping[str, float]  # for each of timings.ACTIVITIES; they add up to the worker's whole time
    stages: Mapping[str, float]  # the seconds of computing, by the stage that the progress bar showed
    loads: Sequence[str]  # the checkpoints that it loaded, in order


class _Pause(NamedTuple):
    """The time for which a worker avoids a checkpoint that it has declined."""

    seconds: float
    ends_at: float


def work(database: sa.Engine, options: Options, display: Display | None = None) -> WorkSummary:
    return _Worker(database, options, display or Display()).run()


class _Worker:
    def __init__(self, database: sa.Engine, options: Options, display: Display) -> None:
        # Statements on `_database` wait out an outage. Those on `_impatient_database` raise.
        self._database, self._impatient_database = retry.patient(database), database
        self._options, self._display = options, display
        self._timings, self._signals, self._downloads = Timings(), StopSignals(), Downloads(options.disk)
        # The first device computes. Any others only hold the weights that do not fit on it.
        self._device, *self._other_devices = device.choose_several(options.device)
        self._capabilities = capabilities.with_plug_ins(plug_ins.usable())
        device.make_current(self._device)
        with database.connect() as connection:
            self._study_id = control.study_id(connection, options.study) if options.study else None
        self._model_cache = self._new_model_cache()

        self._id = 0
        self._cells_taken = self._cells_done = 0
        self._loads: list[str] = []
        self._claim: Claim | None = None
        self._claimed_at = 0.0
        self._store_history: list[Address] = []
        self._declined: dict[str, _Pause] = {}  # by checkpoint
        self._tidying_due = self._idle_work_due = -float("inf")
        # The lost files that this worker could not make again, and the dictionaries whose effects it could not measure.
        self._files_given_up: set[int] = set()
        self._effects_given_up: set[int] = set()

    def _new_model_cache(self) -> ModelCache:
        options = self._options
        memory, *other_memory = (
            options.memory or device.default_memory(each) // options.workers_on_device
            for each in (self._device, *self._other_devices)
        )
        allowance = weights.Allowance(
            Trust(options.trust_remote_code, options.trust_pickles),
            self._downloads,
            memory,
            dict(zip(self._other_devices, other_memory, strict=True)),
        )
        checkpoints = EnqueuedCheckpoints(self._database, self._device, allowance, self._after_loading)
        return ModelCache(checkpoints, self._device, memory, self._progress)

    def run(self) -> WorkSummary:
        drained = False
        with suppress(Stopped), ExitStack() as stack:
            stack.enter_context(self._timings.counting())
            stack.enter_context(self._signals.on_signals())
            self._connect_to_store()
            # Hides the imported libraries' objects from the garbage collector. Searching them would take a third of
            # a second in each collection.
            gc.freeze()
            stack.callback(gc.unfreeze)
            name, lease, rate = (
                device.describe(self._device),
                self._options.lease,
                device.matmul_rate(self._device),
            )
            self._id = workers.register(
                self._database, name, device.versions(), lease, self._capabilities, rate
            )
            self._heartbeat = stack.enter_context(Heartbeat(self._impatient_database, self._id, lease))
            stack.enter_context(self._display)
            stack.callback(self._leave)
            others = "".join(f", with weights on {device.describe(other)}" for other in self._other_devices)
            self._display.line(f"Worker {self._id} is ready on {name}{others}.")
            drained = self._loop()
        return WorkSummary(
            self._id or None,
            self._cells_done,
            drained,
            self._signals.signal,
            self._timings.seconds,
            dict(self._timings.stages),
            self._loads,
        )

    def _loop(self) -> bool:
        """Works until it is stopped.

        Returns True if `--drain` finds nothing left to do, and False after `--max-cells`.
        """
        had_cells = False
        while self._most_to_claim():
            self._signals.check()
            # A search picks its next cells from earlier results. This enqueues them once those results are in.
            advance(self._database, self._study_id)
            if cells := retry.database(self._claim_cells):
                self._compute(cells)
            elif self._options.drain and not self._has_work():
                # Tidying comes first, since it may find that a file is lost.
                self._tidy_up(now=True)
                if not self._do_idle_work():
                    return True
            elif self._options.drain or time.monotonic() < self._idle_work_due or not self._do_idle_work():
                # There is no cell to claim. Without `--drain`, idle work has just been tried if it was due.
                self._tidy_up(now=had_cells)
                self._display.stage("waiting for cells", 0, 0)
                retry.wait(min(_POLL_SECONDS, self._options.lease / 4))
            self._tidy_up()
            had_cells = bool(cells)
        self._tidy_up(now=True)
        return False

    def _has_work(self) -> bool:
        """Whether any cell in scope is unfinished, or a search is about to add some.

        The queue is asked again after the searches, since another worker may have advanced a search in between: the
        search is then no longer due, and its cells are new.
        """
        database, scope = self._database, self._scope()
        return bool(
            queue.has_work(database, scope)
            or searches.due(database, self._study_id)
            or queue.has_work(database, scope)
        )

    def _most_to_claim(self) -> int:
        max_cells, group_size = self._options.max_cells, self._options.group_size
        return group_size if max_cells is None else min(group_size, max_cells - self._cells_taken)

    def _scope(self) -> queue.Scope:
        """The cells that this worker would take: those of its study that it can compute, less any declined checkpoints'."""
        # With `--drain`, a declined checkpoint is never tried again, or the worker would never exit.
        avoided = [
            checkpoint_id
            for checkpoint_id, pause in self._declined.items()
            if self._options.drain or time.monotonic() < pause.ends_at
        ]
        return queue.Scope(self._study_id, avoided, capabilities=self._capabilities)

    def _claim_cells(self) -> list[ClaimedCell]:
        """Takes back dead workers' cells, and then claims a group. Empty if there is none to claim now.

        It first hands back any cells that this worker still holds. An outage may have swallowed the database's
        answer to an earlier claim, and left the worker with cells that it does not know of. For the same reason the
        caller repeats this whole method after an outage, and not just the statement that failed.
        """
        database = self._impatient_database
        queue.release(database, self._id, "preempted")
        if reaped := queue.reap(database, self._heartbeat.connected_for()):
            self._display.line(f"Took back {reaped} cells whose lease had ended.")
        lease, loaded = self._options.lease, self._model_cache.loaded
        return queue.claim(database, self._id, lease, self._scope(), loaded, self._most_to_claim())

    def _connect_to_store(self) -> bool:
        """Follows the MLflow store that the database names, and returns whether it names one yet.

        The first `enqueue` or `db mlflow` may name a store after this worker has started.
        """

        def read() -> tuple[list[Address], Address | None]:
            with self._database.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                history = stores.history(connection)
                return history, stores.for_writing(connection) if history else None

        history, current = retry.database(read)
        if current and current.user and history != self._store_history:
            files = Files(self._database, current, history)
            files.prepare_to_write()
            self._store = DatabaseStore(self._database, files, self._model_cache, self._progress)
            self._publisher = Publisher(self._database, files, current.user.mark)
            self._store_history = history
        return bool(self._store_history)

    def _compute(self, cells: list[ClaimedCell]) -> None:
        """Computes the claimed cells. Any that are still open afterwards are handed back by the next `_claim_cells`."""
        self._connect_to_store()
        # Each cell's model, checkpoint and other coordinates by name, for the log and for MLflow.
        places = cell_rows.places(self._database, [cell.id for cell in cells])
        self._display.line(
            f"{_group_name(places[cells[0].id])}: took {len(cells)} cell{'s' * (len(cells) > 1)}."
        )
        self._cells_taken += len(cells)
        claim = Claim(cells, self._store, partial(self._publish, places), self._decline, self._signals)
        self._claim, self._claimed_at = claim, time.monotonic()
        self._timings.begin_stage("preparing")
        try:
            claim.run()
        except Superseded:
            log.warning(
                "A dictionary of %d cells has been replaced, and they go back to the queue.", len(claim.open)
            )
        except LeaseLost:
            log.warning("The lease on %d cells ended, and they went back to the queue.", len(claim.open))
        self._claim = None
        # If the lease on some cells ended meanwhile, that was not because they killed this worker. So it is not
        # their failure.
        queue.forgive(self._database, cells)

    def _after_loading(self, checkpoint_id: str) -> None:
        """Reserves the checkpoint that this worker will need next, and begins to fetch it."""
        self._loads.append(checkpoint_id)
        if self._most_to_claim() and (
            next_id := queue.reserve_next(self._database, self._id, self._scope(), checkpoint_id)
        ):
            weights.fetch_ahead(self._database, next_id, self._downloads)
        else:
            self._downloads.let_go()

    def _progress(self, stage: str, done: int, total: int) -> None:
        """The engine calls this between its steps, so this is where a signal or a lost lease stops the work."""
        self._signals.check()
        if self._claim and self._heartbeat.has_lost(self._claim.open, self._claimed_at):
            raise LeaseLost
        device.share_cores(self._heartbeat.neighbours)
        self._timings.begin_stage(stage)
        self._display.stage(stage, done, total)

    def _publish(
        self, places: Mapping[int, dict[str, Any]], finished: Sequence[Finished[ClaimedCell]]
    ) -> None:
        """Stores finished cells' results. A stop signal waits a few seconds for this, so that they are not lost."""
        with self._signals.shielded():
            done_before = self._cells_done
            for count in self._publisher.publish(finished, places):
                self._cells_done += count
                self._display.finished(count)
            committed = self._cells_done - done_before
            layers = ", ".join(map(str, sorted({cell.layer for cell, _, _ in finished})))
            first = places[finished[0].cell.id]
            what = f"layer {layers}" if first["layer"] is not None else first.get("task", "a task")
            self._display.line(f"  {what}: {committed} done, {self._cells_done} in all.")
            if committed < len(finished):
                log.warning("Dropped %d results whose lease had ended.", len(finished) - committed)

    def _decline(self, cells: Sequence[ClaimedCell], cause: CannotRunHere) -> None:
        """Hands the cells back for other workers, and avoids their checkpoint for a while."""
        log.warning("Leaving %d cells to other workers. %s", len(cells), cause)
        earlier = self._declined.get(cause.checkpoint_id)
        seconds = min(4 * earlier.seconds, _LONGEST_PAUSE_SECONDS) if earlier else _FIRST_PAUSE_SECONDS
        self._declined[cause.checkpoint_id] = _Pause(seconds, time.monotonic() + seconds)
        self._cells_taken -= len(cells)
        workers.refuse(self._database, self._id, cause.checkpoint_id, str(cause))
        queue.release(self._database, self._id, "declined", cells, str(cause))

    def _do_idle_work(self) -> bool:
        """Makes some lost files again, or measures some missing effects. Returns whether there were any."""
        if self._connect_to_store() and (
            lost_files.remake_some(self._store, self._study_id, self._signals, self._files_given_up)
            or missing_effects.measure_some(
                self._store, self._study_id, self._signals, self._effects_given_up
            )
        ):
            return True
        self._idle_work_due = time.monotonic() + _CHORE_SECONDS
        return False

    def _tidy_up(self, now: bool = False) -> None:
        """Closes dead workers' MLflow runs, and matches finished cells' concepts: if `now`, or else about once a minute."""
        if not now and time.monotonic() < self._tidying_due:
            return
        if self._connect_to_store():
            self._publisher.close_abandoned_runs()
            lineage.match_missing(self._store, self._study_id, self._signals, self._progress)
        self._tidying_due = time.monotonic() + _CHORE_SECONDS

    def _leave(self) -> None:
        """Hands back the worker's cells as it exits.

        If the database is down, they return when their lease ends instead.
        """
        self._downloads.let_go()
        with suppress(Stopped, *retry.OUTAGES), self._signals.shielded(), spent_on("database"):
            if returned := queue.release(self._impatient_database, self._id, "preempted"):
                self._display.line(f"Handed back {returned} cells.")
            workers.report_stopped(self._impatient_database, self._id)


def _group_name(place: Mapping[str, Any]) -> str:
    """A group's name for the log, from one of its cells. Transfer's has no checkpoint, since it has many sources."""
    checkpoint = "transfer" if place["objective"] == "transfer" else place["checkpoint"]
    # A group of curves has many tasks.
    task = None if place.get("cell_kind") == BEHAVIOUR else place.get("task")
    return ", ".join(
        filter(None, [place["model"], task, place.get("cell_kind"), *unusual_axes(place), checkpoint])
    )
