"""Writing many runs at once to a SQLite store of MLflow's.

MLflow's client spends six transactions and about 35 ms on a run, a third of what a small cell takes to compute.
These are the same rows, in one transaction. A store whose tables are not the ones below is left to the client.
"""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_METRIC = ("run_uuid", "key", "value", "step", "timestamp", "is_nan")
_RUN_CONSTANTS = {
    "source_type": "UNKNOWN",
    "source_name": "",
    "source_version": "",
    "entry_point_name": "",
    "user_id": "unknown",
    "status": "RUNNING",
    "lifecycle_stage": "active",
    "end_time": None,
    "deleted_time": None,
}
_COLUMNS = {
    "runs": ("run_uuid", "name", "artifact_uri", "experiment_id", "start_time", *_RUN_CONSTANTS),
    "tags": ("run_uuid", "key", "value"),
    "params": ("run_uuid", "key", "value"),
    "metrics": _METRIC,
    "latest_metrics": _METRIC,
}
_LOCK_SECONDS = 2


def now() -> int:
    return int(time.time() * 1000)


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    tags: Mapping[str, str]
    parameters: Mapping[str, str]
    metrics: Sequence[tuple[str, float, int]]  # name, finite value and step, by rising step
    file: bytes
    started_at: int = field(default_factory=now)


def is_known(store: Path) -> bool:
    with _transaction(store) as connection:
        return all(
            {row[1] for row in connection.execute(f"PRAGMA table_info({table})")} == set(columns)
            for table, columns in _COLUMNS.items()
        )


def add(store: Path, experiment_id: str, runs: Sequence[tuple[str, str, Run]]) -> bool:
    """Each run comes after its id and its artifacts' URI. False if the experiment has been deleted."""
    rows: dict[str, list[tuple[object, ...]]] = {table: [] for table in _COLUMNS}
    for run_id, uri, run in runs:
        rows["runs"].append((run_id, run.name, uri, experiment_id, run.started_at, *_RUN_CONSTANTS.values()))
        rows["tags"] += [(run_id, *tag) for tag in {**run.tags, "mlflow.runName": run.name}.items()]
        rows["params"] += [(run_id, *parameter) for parameter in run.parameters.items()]
        points = [(run_id, *metric, run.started_at, False) for metric in run.metrics]
        rows["metrics"] += points
        rows["latest_metrics"] += {point[1]: point for point in points}.values()
    with _transaction(store) as connection:
        active = "SELECT 1 FROM experiments WHERE experiment_id = ? AND lifecycle_stage = 'active'"
        if not connection.execute(active, [experiment_id]).fetchall():
            return False
        for table, columns in _COLUMNS.items():
            marks = ", ".join("?" * len(columns))
            connection.executemany(
                f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", rows[table]
            )
    return True


def end(store: Path, statuses: Mapping[str, str]) -> None:
    with _transaction(store) as connection:
        connection.executemany(
            "UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?",
            [(status, now(), run_id) for run_id, status in statuses.items()],
        )


@contextmanager
def _transaction(store: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{store.as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, _LOCK_SECONDS, uri=True)) as connection, connection:
        yield connection
