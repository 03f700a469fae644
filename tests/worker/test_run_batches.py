"""Runs that are written in one transaction, against those of MLflow's own calls."""

import pickle
import sqlite3
from contextlib import closing
from dataclasses import replace
from operator import methodcaller

import pytest

from cdtrack.domain.store import address
from cdtrack.tracking import artifacts, batches
from cdtrack.tracking.cell_run import CellRun
from cdtrack.tracking.client import CELLS

CURVE = [("loss_curve", 1 / 3, 7), ("loss_curve", 2.5, 0)]


@pytest.fixture
def store():
    local = artifacts.Store(address(None))
    local.prepare()
    return local


def new_run():
    return CellRun("it's ⟦a⟧", {"tag": "%"}, {"layer": "2"}, [("kl", 1e-300, 0), *CURVE], b"file", 1000)


def stored(store, run_id):
    """Every row of the run, in any of MLflow's tables."""
    with closing(sqlite3.connect(store.address.sqlite_file)) as tables:
        names = tables.execute(
            "SELECT t.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE c.name = 'run_uuid'"
        )
        return {
            name: sorted(
                repr(row).replace(run_id, "RUN")
                for row in tables.execute(f"SELECT * FROM {name} WHERE run_uuid = ?", [run_id])
            )
            for (name,) in names.fetchall()
        }


def test_a_batch_writes_what_mlflow_would_and_only_once(store, monkeypatch):
    run = new_run()
    assert store.open_cells([run]) == store.open_cells([run])
    # As if a later MLflow had other tables.
    monkeypatch.setattr(batches, "_rows", lambda *_, rows=batches._rows: {**rows(*_), "gone": [{}]})
    other = replace(run, id="1" * 32)
    [by_mlflow] = store.open_cells([other])
    assert not any(stored(store, other.id).values())
    assert stored(store, run.id) == stored(store, by_mlflow.run_id)
    assert len(stored(store, run.id)["metrics"]) == 3
    store.end_runs(dict.fromkeys([run.id, by_mlflow.run_id], "KILLED"))


def test_runs_end_together_but_for_one_that_was_deleted(store):
    runs = [file.run_id for file in store.open_cells([new_run() for _ in range(3)])]
    store.client.call(methodcaller("delete_run", runs[2]))
    statuses = dict(zip([*runs, "unknown"], ["FINISHED", "KILLED", "FINISHED", "KILLED"], strict=True))
    assert store.client.call(methodcaller("end_runs", statuses))
    ended = [store.client.run(run_id).info for run_id in runs]
    assert [(run.status, bool(run.end_time)) for run in ended] == [
        ("FINISHED", True),
        ("KILLED", True),
        ("RUNNING", False),
    ]


def test_a_detached_store_answers_without_classes_that_would_import_mlflow(tmp_path):
    store = artifacts.Store(address(None), detached=True)
    store.prepare()
    run_id = store.client.create_run(CELLS, "plain", {"test": tmp_path.name})
    answers = (
        store.client.experiment(CELLS),
        store.client.run(run_id),
        store.client.find_runs(CELLS, {"test": tmp_path.name}),
    )
    store.client.delete_run(run_id)
    assert [(run.info.run_id, run.data.tags["test"]) for run in answers[2]] == [(run_id, tmp_path.name)]
    assert b"mlflow.entities" not in pickle.dumps(answers)
    assert b"PagedList" not in pickle.dumps(answers)
