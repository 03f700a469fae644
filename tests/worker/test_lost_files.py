"""Any stored file may go missing or be damaged. The workers make it again, and never mix two dictionaries."""

import json
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from cdtrack.db import lost, queue, stores
from cdtrack.db.statement import execute
from cdtrack.doctor import files
from cdtrack.domain.errors import CdtrackError
from cdtrack.tracking import artifacts
from cdtrack_runner.engine import examples
from cdtrack_runner.engine.dictionaries.methods import pca, svd
from cdtrack_runner.worker import publisher, retry
from tests.support import audit, autoencoders, tiny

ONE = {
    "objectives": ["reconstruction"],
    "models": [{"name": "tiny", "path": "run", "layers": [1], "concepts": 4}],
}
RESULTS = "SELECT cell_id, attempt, dictionary_id, kl FROM results ORDER BY 1"


@pytest.fixture(autouse=True)
def run(tmp_path):
    tiny.save_run(tmp_path / "run")


@pytest.fixture
def finished_once(database, study, drain):
    """Two cells, one for each checkpoint."""
    study(**ONE)
    drain()
    return audit.rows(database, RESULTS)


@pytest.fixture
def lose(database):
    def run(table, damage=Path.unlink, where="true"):
        damage(
            audit.local_file(
                database, audit.value(database, f"SELECT min(artifact_id) FROM {table} WHERE {where}")
            )
        )

    return run


@pytest.fixture
def other_fits(monkeypatch):
    """As another device's rounding would make them."""
    return lambda: monkeypatch.setattr(svd, "fit", pca.fit)


def test_files_that_come_out_the_same_are_put_back_and_change_no_result(
    database, finished_once, study, drain, lose
):
    lose("dictionaries", lambda path: path.write_bytes(path.read_bytes()[:-4] + b"four"))
    lose("token_ids")
    study(**ONE, penalties=[0.001, 0.01])
    assert drain().done == 2
    assert audit.rows(database, RESULTS)[:2] == finished_once
    assert (audit.failures(database), audit.value(database, "SELECT count(*) FROM lost_files")) == (0, 0)
    audit.check(database)


def test_a_dictionary_that_comes_out_otherwise_takes_its_results_with_it(
    database, finished_once, study, drain, lose, other_fits
):
    (cell, _, old, kl), untouched = finished_once
    lose("dictionaries")
    other_fits()
    study(**ONE, penalties=[0.001, 0.01])
    assert drain().done == 3
    now = audit.rows(database, RESULTS)
    assert now[1] == untouched
    assert (now[0][1], now[0][2]) == (2, now[2][2]) != (2, old)
    [(superseded, kept)] = audit.rows(database, "SELECT cell_id, result FROM superseded_results")
    assert (superseded, kept["kl"], len(kept["concepts"])) == (cell, kl, 4)
    assert now[0][3] != kl
    audit.check(database)


def test_a_worker_that_still_holds_the_old_dictionary_cannot_commit_with_it(
    database, study, drain, monkeypatch, other_fits
):
    study(**ONE)
    publish = publisher.Publisher.publish

    def late(self, finished, places):
        monkeypatch.setattr(publisher.Publisher, "publish", publish)
        artifact = audit.value(database, "SELECT artifact_id FROM dictionaries")
        execute(database, "INSERT INTO cdtrack.lost_files VALUES (:id, 'lost')", id=artifact)
        lost.supersede(database, artifact)
        other_fits()
        return publish(self, finished, places)

    monkeypatch.setattr(publisher.Publisher, "publish", late)
    drain()
    assert (audit.outcomes(database), audit.failures(database)) == ({"preempted": 1, "done": 2}, 0)
    audit.check(database)


def test_doctor_finds_files_that_nobody_reads_and_a_result_stays_while_its_checkpoint_is_gone(
    database, finished_once, drain, lose, cdtrack, tmp_path
):
    def deep(status):
        return next(
            one
            for one in json.loads(cdtrack("doctor", "--deep", "--json", status=status).stdout)
            if one["check"] == "files"
        )["detail"]

    assert deep(0) == "All 5 have their recorded hashes."
    lose("results")
    lose("dictionaries", where=f"id = {finished_once[1][2]}")
    found = deep(1)
    assert "1 of the cell files" in found
    assert "its cells are computed again: at most 1." in found
    assert "2 stored files are lost" in cdtrack("status").stdout

    aside = shutil.move(tmp_path / "run", tmp_path / "aside")
    assert drain().done == 0
    assert audit.rows(database, RESULTS) == finished_once
    shutil.move(aside, tmp_path / "run")
    assert drain().done == 1
    assert [row[2:] for row in audit.rows(database, RESULTS)] == [row[2:] for row in finished_once]
    deep(0)
    audit.check(database)


def test_a_lost_saved_autoencoder_comes_back_with_its_study(database, study, drain, lose, cdtrack, tmp_path):
    keys = ONE | {
        "methods": "sae",
        "dictionaries": [
            autoencoders.entry(autoencoders.saelens(tmp_path / "sae", tensors=autoencoders.exact()))
        ],
    }
    study(**keys)
    lose("saved_dictionaries")
    drain()
    assert "Enqueue its study again" in audit.value(database, "SELECT error FROM cells")
    study(**keys)
    cdtrack("retry", "tiny")
    assert drain().done == 2


def test_work_goes_into_a_new_shared_run_once_its_own_is_deleted(database, finished_once):
    with database.connect() as connection:
        store = artifacts.Store(stores.for_writing(connection))
    store.prepare()
    first = store.put_shared("a", b"a")
    assert store.put_shared("b", b"b").run_id == first.run_id
    audit.client(database).delete_run(first.run_id)
    assert store.put_shared("c", b"c").run_id != first.run_id


def test_a_read_only_database_is_waited_for_and_named(database, server, study, drain, cdtrack, monkeypatch):
    study(**ONE)
    publish, waits, checkups = publisher.Publisher.publish, [], []

    def read_only(value):
        with server.admin.connect() as admin:
            admin.execute(
                sa.text(f"ALTER DATABASE {database.url.database} SET default_transaction_read_only = {value}")
            )

    def after_a_failover(self, finished, places):
        monkeypatch.setattr(publisher.Publisher, "publish", publish)
        read_only("on")
        database.dispose()
        return publish(self, finished, places)

    def wait(_):
        waits.append(dict(retry.waiting_for))
        if len(waits) == 2:
            try:
                checkups.append(cdtrack("doctor").stdout)
            finally:
                read_only("off")

    monkeypatch.setattr(publisher.Publisher, "publish", after_a_failover)
    monkeypatch.setattr(retry, "wait", wait)
    drain()
    assert "It is read-only" in checkups[0]
    assert "read-only transaction" in str(waits[1])
    assert audit.outcomes(database) == {"done": 2}


def test_a_statement_that_always_times_out_is_not_tried_for_ever(database, monkeypatch):
    def slow():
        with database.begin() as connection:
            connection.exec_driver_sql("SET LOCAL statement_timeout = 20; SELECT pg_sleep(1)")

    monkeypatch.setattr(retry, "wait", lambda _: None)
    with pytest.raises(CdtrackError, match=r"One call to the database keeps failing.*statement timeout"):
        retry.database(slow)


def test_a_worker_that_is_frozen_in_a_write_to_the_local_store_holds_up_no_other(database, study, worker):
    study(**ONE | {"objectives": ["reconstruction", "downstream"], "penalties": [0.001, 0.01, 0.1]})
    with database.connect() as connection:
        file = stores.history(connection)[0].sqlite_file

    def is_locked(seconds):
        with closing(sqlite3.connect(file, seconds)) as neighbour:
            try:
                neighbour.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                return True
        return False

    frozen, caught = worker("--drain", forks_store=False), 0
    frozen.wait_for("is ready")
    while frozen.status is None:
        if is_locked(0):
            frozen.send(signal.SIGSTOP)
            caught += 1
            assert not is_locked(20)
            frozen.send(signal.SIGCONT)
        time.sleep(0.005)
    assert caught > 1
    assert audit.states(database) == {"done": 12}


def test_token_ids_that_come_out_otherwise_are_not_used(
    database, finished_once, study, drain, lose, monkeypatch
):
    lose("token_ids")
    tokenize = examples.tokenize
    monkeypatch.setattr(examples, "tokenize", lambda *given: tokenize(*given[:-1], 7))
    study(**ONE, penalties=[0.001, 0.01])
    assert drain().done == 0
    assert "come out otherwise" in audit.value(database, "SELECT max(error) FROM cells")
    assert audit.rows(database, RESULTS) == finished_once


@pytest.mark.usefixtures("brief_fits")
def test_a_result_stands_while_its_source_dictionary_cannot_be_made_again(
    database, study, drain, lose, other_fits, cdtrack, tmp_path
):
    study(**ONE | {"objectives": ["transfer"]})
    drain()
    before = audit.rows(database, RESULTS)
    for _, _, dictionary, _ in before:
        lose("dictionaries", where=f"id = {dictionary}")
    shutil.rmtree(tmp_path / "run/checkpoint-10")
    other_fits()
    cdtrack("doctor", "--deep", status=1)
    drain()
    assert audit.rows(database, RESULTS) == before


@pytest.mark.usefixtures("brief_fits")
def test_a_worker_that_cannot_compute_the_results_again_declines_once(
    database, study, drain, lose, other_fits, tmp_path
):
    study(**ONE | {"objectives": ["transfer"]})
    drain()
    lose(
        "dictionaries",
        where="id IN (SELECT dictionary_id FROM results WHERE dictionary_id <> target_dictionary_id)",
    )
    other_fits()
    study(**ONE | {"objectives": ["reconstruction", "transfer"]})
    execute(
        database,
        "UPDATE cdtrack.checkpoint_locations SET host = 'far', location = '/far/run/last' WHERE location LIKE '%20'",
    )
    drain()
    assert audit.outcomes(database) == {"done": 2, "declined": 2}


def test_a_file_is_known_to_be_lost_though_an_earlier_store_is_out_of_reach(database, finished_once, lose):
    lose("results")
    execute(
        database, "INSERT INTO cdtrack.stores (id, uri, host) VALUES (0, 'sqlite:////far/store.db', 'far')"
    )
    assert "1 of the cell files" in files.findings(database)[1][0]


def test_a_worker_that_outlives_a_gc_stores_the_token_ids_again(database, study, drain, cdtrack, monkeypatch):
    study(**ONE)
    has_work, again = queue.has_work, [True]

    def after_a_gc(*given):
        if again and again.pop():
            cdtrack("delete", "tiny", "--yes")
            cdtrack("db", "gc", "--yes", "--keep-days", 0)
            study(**ONE)
        return has_work(*given)

    monkeypatch.setattr(queue, "has_work", after_a_gc)
    assert drain().done == 4
    assert audit.rows(database, "SELECT leaked_examples FROM cell_results") == [(0,), (0,)]


def test_a_tasks_dictionary_goes_with_the_texts(database, study, drain, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts(64))
    study(**ONE | {"objectives": ["task"]}, tasks=[{"name": "t", "path": "rows.jsonl", "fit_on": "data"}])
    drain()
    artifact = audit.value(database, "SELECT min(artifact_id) FROM dictionaries WHERE text_id IS NULL")
    execute(database, "INSERT INTO cdtrack.lost_files VALUES (:id, 'lost')", id=artifact)
    assert len(lost.supersede(database, artifact)) == 1
    assert audit.rows(database, "SELECT count(*), count(text_id) FROM dictionaries") == [(2, 1)]
