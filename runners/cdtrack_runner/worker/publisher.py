"""Finished cells' way into MLflow and the database."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from cdtrack.db import queue, results, workers
from cdtrack.domain.plan import unusual_axes
from cdtrack.tracking import artifacts
from cdtrack.tracking.artifacts import Run
from cdtrack_runner.engine.cells import Outcome
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.shared_files import serialised
from cdtrack_runner.worker.timings import spent_on

# The artifact has every step. MLflow's charts get this many, since each is a row in its database.
_CURVE_POINTS = 16
# Cells to a commit: few enough that a worker told to stop gets them through a slow server in time.
_PORTION = 16


class Finished(NamedTuple):
    cell: queue.ClaimedCell
    outcome: Outcome
    result: results.Result


class Publisher:
    def __init__(self, database: sa.Engine, store: artifacts.Store) -> None:
        self._database, self._store = database, store
        self._mark = {"cdtrack.database": retry.database(workers.database_mark, database)}

    def publish(self, finished: Sequence[Finished], places: Mapping[int, dict[str, Any]]) -> Iterator[int]:
        """Files first, so that no result ever lacks them. Yields how many each commit kept."""
        for start in range(0, len(finished), _PORTION):
            portion = finished[start : start + _PORTION]
            with spent_on("MLflow"):
                runs = [self._run(one, places[one.cell.id]) for one in portion]
            files = retry.mlflow(self._store.open_cells, runs)
            rows = [(one.cell, one.result, file) for one, file in zip(portion, files, strict=True)]
            kept = retry.database(results.commit, self._database, rows)
            yield len(kept)
            ends = {file.run_id: "FINISHED" if cell.id in kept else "KILLED" for cell, _, file in rows}
            retry.mlflow(self._store.end_runs, ends)

    def close_abandoned_runs(self) -> None:
        """A worker may die between opening a run and closing it. The database knows how its attempt ended."""
        # Shared runs only hold files, so none has a reason to be RUNNING.
        ends = dict.fromkeys(retry.mlflow(self._store.open_runs, {}, artifacts.SHARED), "FINISHED")
        for run_id, tags in retry.mlflow(self._store.open_runs, self._mark).items():
            cell_id, attempt = int(tags["cdtrack.cell_id"]), int(tags["cdtrack.attempt"])
            if (
                status := retry.database(results.run_status, self._database, cell_id, attempt, run_id)
            ) != "RUNNING":
                ends[run_id] = status
        retry.mlflow(self._store.end_runs, ends)

    def _run(self, finished: Finished, place: dict[str, Any]) -> Run:
        cell, outcome, _ = finished
        parameters = {
            **place,
            **cell.settings,
            "k": len(outcome.scores["gate"]),
            "checkpoint_id": cell.checkpoint_id,
        }
        return Run(
            ", ".join(
                [
                    "{model} {checkpoint} layer {layer} {method} {objective}".format(**place),
                    *unusual_axes(place),
                ]
            ),
            self._mark | {"cdtrack.cell_id": str(cell.id), "cdtrack.attempt": str(cell.attempt)},
            {name: str(value) for name, value in parameters.items()},
            list(_metrics(outcome)),
            serialised(outcome.artifacts),
        )


def _metrics(outcome: Outcome) -> Iterator[tuple[str, float, int]]:
    yield from ((name, value, 0) for name, value in outcome.measures.items() if value is not None)
    for name in ("loss_curve", "occupancy_curve"):
        curve = outcome.artifacts[name].tolist()
        for step in sorted(
            {point * (len(curve) - 1) // (_CURVE_POINTS - 1) for point in range(_CURVE_POINTS)}
        ):
            yield name, curve[step], step
