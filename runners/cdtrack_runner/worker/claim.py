"""The cells that a worker has claimed, and what each error means for them. One cell's failure does not fail others."""

import logging
import traceback
from collections.abc import Callable, Sequence

import psycopg
import torch

from cdtrack.db import queue, shared
from cdtrack.db.queue import ClaimedCell
from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.tracking.errors import Damaged
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.pipeline import run as pipeline_run
from cdtrack_runner.pipeline.errors import CannotRunHere
from cdtrack_runner.pipeline.group import Finished, Group
from cdtrack_runner.worker import weights
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.signals import StopSignals
from cdtrack_runner.worker.store import DatabaseStore

log = logging.getLogger(__name__)


class LeaseLost(BaseException):
    """Other workers have taken back every open cell of the claim, so this worker stops computing them.

    That is not a failure of the cells. It is a `BaseException` so that `except Exception` does not treat it as one.
    """


class Superseded(LeaseLost):
    """A dictionary or another row that the claim uses has been deleted, so the database refuses its results."""


class DeviceFailed(CdtrackError):
    """Ends the worker. After a CUDA error every later call fails too, which would use up each cell's attempts."""


class Claim(Group[ClaimedCell]):
    """A `Group` of cells that this worker holds leases on.

    It records failures in the queue, and goes on with the rest.
    """

    def __init__(
        self,
        cells: Sequence[ClaimedCell],
        store: DatabaseStore,
        commit: Callable[[Sequence[Finished[ClaimedCell]]], None],
        decline: Callable[[Sequence[ClaimedCell], CannotRunHere], None],
        signals: StopSignals,
    ) -> None:
        super().__init__(cells, commit)
        self._store, self._decline, self._signals = store, decline, signals

    def run(self) -> None:
        try:
            self._store.forget_deleted_inputs(self.first.input_id)
        except Exception as error:
            self.fail(self.open, error)
        else:
            pipeline_run.run(self, self._store, self._store.model_cache)

    def attempt(self, compute: Callable[[Sequence[ClaimedCell]], None], cells: Sequence[ClaimedCell]) -> None:
        """Calls `compute` on the cells. After an error each half is tried separately, down to the cells that cause it.

        There is no such bisection for an error that would hit every cell, such as a checkpoint that cannot be
        loaded.
        """
        if not (cells := self.still_open(cells)):
            return
        try:
            compute(cells)
            return
        except Exception as error:
            cells = self.still_open(cells)
            could_not_load = self._store.model_cache.loaded != self.first.target_id
            if len(cells) <= 1 or could_not_load or _ends_the_claim(error):
                self.fail(cells, error)
                return
        # This is outside the `except` block, since the error's traceback keeps its tensors alive.
        half = len(cells) // 2
        self.attempt(compute, cells[:half])
        self.attempt(compute, cells[half:])

    def fail(self, cells: Sequence[ClaimedCell], error: Exception) -> None:
        """Records the error as these cells' failure, unless they are not to blame for it.

        - A stop signal, or a service that refuses this worker, ends the worker and fails no cell.
        - If a row that the cells use was deleted, the claim ends, and they go back to the queue.
        - If this machine cannot run the checkpoint, the cells are left to other workers.
        - A failure of the GPU ends the worker. The cells then run one at a time, to find any that causes it.
        - An error that another attempt would repeat fails the cells for good. After any other, they are tried
          again.
        """
        self._signals.check()
        if isinstance(error, REFUSALS):
            raise error
        if _is_about_a_deleted_row(error):
            raise Superseded from error
        cells = self.still_open(cells)
        self._close(cells)
        if isinstance(error, CannotRunHere):
            self._decline(cells, error)
            return
        is_permanent = isinstance(error, EngineError | weights.Changed | Damaged)
        summary = details = str(error)
        if not is_permanent and not isinstance(error, CdtrackError):
            # Nobody foresaw this error, so its traceback is kept for whoever looks into it.
            summary = f"{type(error).__name__}: {first_line(error)}"
            details = summary + "\n\n" + "".join(traceback.format_exception(error, limit=-6, chain=False))
        if isinstance(error, torch.AcceleratorError):
            queue.crash(self._store.database, cells, details)
            raise DeviceFailed(f"The GPU has failed: {first_line(error)}. Start the worker again.") from error
        if queue.fail(self._store.database, cells, details, is_permanent):
            which = f"Cell {cells[0].id}" if len(cells) == 1 else f"{len(cells)} cells"
            log.warning("%s failed: %s", which, summary)


def _ends_the_claim(error: Exception) -> bool:
    return isinstance(error, (*REFUSALS, torch.AcceleratorError)) or _is_about_a_deleted_row(error)


def _is_about_a_deleted_row(error: Exception) -> bool:
    return isinstance(error, shared.Gone) or isinstance(
        getattr(error, "orig", None), psycopg.errors.ForeignKeyViolation
    )
