"""Uploading finished cells to MLflow, and committing their results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from cdtrack.db import results
from cdtrack.db.queue import ClaimedCell
from cdtrack.domain.axes import unusual_axes
from cdtrack.domain.cells import CellResult, TableResult
from cdtrack.tracking.cell_run import CellRun
from cdtrack.tracking.client import CELLS, SHARED
from cdtrack_runner.pipeline.group import Finished
from cdtrack_runner.worker.files import Files, serialised
from cdtrack_runner.worker.timings import spent_on

# A cell's file has every step of its loss and occupancy curves. MLflow's charts get only this many points of each,
# since every point is a row in MLflow's database.
_CURVE_POINTS = 16
# Small enough that a worker which is being stopped can still upload and commit a batch, even to a slow server.
_CELLS_PER_COMMIT = 16


class Publisher:
    def __init__(self, database: sa.Engine, files: Files, database_mark: str) -> None:
        self._database, self._files = database, files
        # Another database may write to the same MLflow store. This tag marks the runs that belong to this database.
        self._database_tag = {"cdtrack.database": database_mark}

    def publish(
        self, finished: Sequence[Finished[ClaimedCell]], places: Mapping[int, dict[str, Any]]
    ) -> Iterator[int]:
        """Uploads the cells' files and then commits their results, so that no result ever lacks its file.

        Cells of the kinds `behaviour` and `circuit` have no file, and are only committed. A cell that has been
        taken from this worker is not committed. `places` has each cell's coordinates by name, under its id. Yields
        the number of cells in each commit.
        """
        for cell, result, _ in finished:
            if isinstance(result, TableResult):
                yield int(results.commit_tables(self._database, cell, result))
        finished = [done for done in finished if isinstance(done.result, CellResult)]
        for start in range(0, len(finished), _CELLS_PER_COMMIT):
            batch = finished[start : start + _CELLS_PER_COMMIT]
            with spent_on("MLflow"):
                runs = [self._mlflow_run(done, places[done.cell.id]) for done in batch]
            files = self._files.start_runs(runs)
            rows = [(done.cell, done.result, file) for done, file in zip(batch, files, strict=True)]
            committed = results.commit(self._database, rows)
            yield len(committed)
            self._files.end_runs(
                {file.run_id: "FINISHED" if cell.id in committed else "KILLED" for cell, _, file in rows}
            )

    def close_abandoned_runs(self) -> None:
        """Ends the MLflow runs that dead workers left RUNNING, with the outcome that the database has for their attempts."""
        # A run that holds a shared file only stores it, so it can be ended whichever worker started it.
        statuses = dict.fromkeys(self._files.running_runs(SHARED, {}), "FINISHED")
        for run_id, tags in self._files.running_runs(CELLS, self._database_tag).items():
            cell_id, attempt = int(tags["cdtrack.cell_id"]), int(tags["cdtrack.attempt"])
            if (status := results.run_status(self._database, cell_id, attempt, run_id)) != "RUNNING":
                statuses[run_id] = status
        self._files.end_runs(statuses)

    def _mlflow_run(self, finished: Finished[ClaimedCell], place: dict[str, Any]) -> CellRun:
        cell, result, tensors = finished
        name = "{model} {checkpoint} layer {layer} {method} {objective}".format(**place)
        parameters = {**place, **cell.settings, "k": result.k, "checkpoint_id": cell.checkpoint_id}
        return CellRun(
            ", ".join([name, *unusual_axes(place)]),
            self._database_tag | {"cdtrack.cell_id": str(cell.id), "cdtrack.attempt": str(cell.attempt)},
            {name: str(value) for name, value in parameters.items()},
            list(_metrics(finished)),
            serialised(tensors),
        )


def _metrics(finished: Finished) -> Iterator[tuple[str, float, int]]:
    """MLflow's metrics for a cell, as (name, value, step): each measure, and evenly spaced points of each curve."""
    yield from ((name, value, 0) for name, value in finished.result.measures.items() if value is not None)
    for name, tensor in finished.tensors.items():
        if name.endswith("_curve"):
            curve = tensor.tolist()
            steps = {point * (len(curve) - 1) // (_CURVE_POINTS - 1) for point in range(_CURVE_POINTS)}
            yield from ((name, curve[step], step) for step in sorted(steps))
