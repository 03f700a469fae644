"""A finished cell's way into MLflow and the database."""

from collections.abc import Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from cdtrack import artifacts
from cdtrack.db import cells, queue, results, workers
from cdtrack_runner.engine.cells import Outcome
from cdtrack_runner.worker.commons import serialised
from cdtrack_runner.worker.stopping import patiently

# The artifact has every step. MLflow's charts get this many, since each is a row in its database.
_CURVE_POINTS = 16


@dataclass(frozen=True)
class Delivery:
    engine: sa.Engine
    store: artifacts.Store

    def deliver(self, cell: queue.Cell, outcome: Outcome, result: results.Result) -> bool:
        """Files first, so that no result ever lacks them. False if the cell is no longer this worker's."""
        place = patiently(cells.coordinates, self.engine, cell.id)
        name = "{model} {checkpoint} layer {layer} {method} {objective}".format(**place)
        tags = self._mark() | {"cdtrack.cell_id": str(cell.id), "cdtrack.attempt": str(cell.attempt)}
        parameters = {
            **place,
            **cell.settings,
            "k": len(outcome.scores["gate"]),
            "checkpoint_id": cell.checkpoint_id,
        }

        run_id = patiently(self.store.start_run, artifacts.CELLS, name, tags)
        patiently(self.store.log, run_id, parameters, list(_metrics(outcome)))
        file = patiently(self.store.put, run_id, "cell", serialised(outcome.artifacts))
        committed = patiently(results.commit, self.engine, cell, result, file)
        patiently(self.store.end_run, run_id, "FINISHED" if committed else "KILLED")
        return committed

    def close_abandoned_runs(self) -> None:
        """A worker may die between opening a run and closing it. The database knows how its attempt ended."""
        for run_id, tags in self.store.open_runs(self._mark()).items():
            status = results.run_status(
                self.engine, int(tags["cdtrack.cell_id"]), int(tags["cdtrack.attempt"]), run_id
            )
            if status != "RUNNING":
                self.store.end_run(run_id, status)
        self.store.close_shared_runs()

    def _mark(self) -> dict[str, str]:
        return {"cdtrack.database": patiently(workers.database_mark, self.engine)}


def _metrics(outcome: Outcome) -> Iterator[tuple[str, float, int]]:
    yield from ((name, value, 0) for name, value in outcome.measures.items() if value is not None)
    for name in ("loss_curve", "occupancy_curve"):
        curve = outcome.artifacts[name].tolist()
        for step in sorted(
            {point * (len(curve) - 1) // (_CURVE_POINTS - 1) for point in range(_CURVE_POINTS)}
        ):
            yield name, curve[step], step
