"""Workers and a team's MLflow."""

import json
import signal
import socket
from functools import partial
from pathlib import Path

import pytest

from cdtrack.db import stores
from cdtrack.db.statement import execute
from cdtrack.domain import files
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.store import Artifact, address
from cdtrack.tracking import artifacts
from cdtrack_runner.worker import retry
from scripts import soak
from tests.support import audit, services
from tests.support.mishaps import COMMIT, END_RUNS, WAVE, Gate, die_before, with_short_grace
from tests.support.services import wait_until

DRAIN = ("work", "--device", "cpu", "--drain")


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with services.Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def mlflow(running_server, database):
    """The database's store. Workers learn of it from there."""
    running_server.start()
    with database.begin() as connection:
        stores.record(connection, address(running_server.uri))
    return running_server


def test_an_outage_loses_no_work_and_costs_no_attempts(database, mlflow, study, worker, tmp_path):
    study(seeds=[0, 1])
    of_other_tests = set(mlflow.artifacts.rglob("cell-*.safetensors"))
    moments = [
        (WAVE, 1),
        (END_RUNS, 2),
        ("cdtrack.tracking.artifacts:Store._put", 4),
        ("cdtrack.tracking.artifacts:Store.get", 2),
    ]
    gates = [Gate(tmp_path / f"gate-{place}", *moment) for place, moment in enumerate(moments)]
    fleet = []
    for gate in gates:
        fleet.append(worker("--drain", "--lease", 10, prelude=gate))
        gate.reached_by(fleet[-1])
    mlflow.stop()
    for gate, one in zip(gates, fleet, strict=True):
        gate.open()
        one.wait_for("Waiting for MLflow")
    late = worker()
    late.wait_for("Waiting for MLflow")
    late.send(signal.SIGTERM)
    assert late.wait() == 128 + signal.SIGTERM
    mlflow.start()
    assert [one.wait() for one in fleet] == [0] * 4
    assert audit.outcomes(database) == {"done": 16}
    assert len(audit.runs(database)) == 16
    audit.check(database)
    assert len(set(mlflow.artifacts.rglob("cell-*.safetensors")) - of_other_tests) == 16
    assert "View run" not in fleet[0].output


def test_a_worker_told_to_stop_while_the_server_hangs_hands_its_cells_back(
    database, mlflow, study, worker, tmp_path
):
    study()
    gate = Gate(tmp_path / "gate", "cdtrack.tracking.artifacts:Store.open_cells")
    stopped = worker(prelude=partial(with_short_grace, gate))
    gate.reached_by(stopped)
    mlflow.send(signal.SIGSTOP)
    try:
        gate.open()
        stopped.send(signal.SIGTERM)
        assert stopped.wait() == 128 + signal.SIGTERM
    finally:
        mlflow.send(signal.SIGCONT)
    assert audit.outcomes(database) == {"preempted": 4}


def test_no_run_stays_running_for_a_dead_attempt(database, mlflow, study, worker, drain):
    study()
    assert worker("--lease", 1, prelude=partial(die_before, COMMIT)).wait() == -signal.SIGKILL
    assert [run.info.status for run in audit.runs(database)] == ["RUNNING"] * 2
    drain(lease=1)
    assert sorted(run.info.status for run in audit.runs(database)) == ["FINISHED"] * 8 + ["KILLED"] * 2
    audit.check(database)


def test_a_file_that_the_server_lost_or_changed_is_damage_and_no_outage(mlflow):
    store = artifacts.Store(address(mlflow.uri))
    store.prepare()
    file = store.put_shared("lost", b"right")
    [path] = mlflow.artifacts.rglob(file.path)
    path.write_bytes(b"wrong")
    with pytest.raises(artifacts.Damaged, match="SHA-256"):
        store.get(file)
    path.unlink()
    with pytest.raises(artifacts.Damaged, match="not there"):
        store.get(file)


def test_a_server_that_cannot_store_files_is_waited_for_and_gets_one_run(mlflow):
    store = artifacts.Store(address(mlflow.uri))
    store.prepare()
    run = artifacts.CellRun("once", {"test": "once"}, {"p": "1"}, [("m", 1.0, 0)], b"x")
    aside = mlflow.artifacts.rename(mlflow.folder / "aside")
    mlflow.artifacts.touch()
    try:
        with pytest.raises(artifacts.StoreDown):
            store.open_cells([run])
    finally:
        mlflow.artifacts.unlink()
        aside.rename(mlflow.artifacts)
    # The server may have closed the connection on which it failed.
    [file] = retry.mlflow(store.open_cells, [run])
    assert list(store.open_runs(run.tags)) == [file.run_id]


def test_what_a_proxy_answers_in_the_servers_place_is_an_outage_and_no_file(mlflow, monkeypatch, tmp_path):
    store = artifacts.Store(address(mlflow.uri))
    store.prove()
    store.prepare()
    file, client = store.put_shared("right", b"right"), store.client.call(type)
    (tmp_path / "page").write_text("<h1>Log in</h1>")
    monkeypatch.setattr(client, "log_artifact", lambda *_: None)
    monkeypatch.setattr(client, "download_artifacts", lambda *_: tmp_path / "page")
    for call in (lambda: store.put_shared("other", b"other"), lambda: store.get(file), store.prove):
        with pytest.raises(artifacts.StoreDown):
            call()

    monkeypatch.setattr(retry, "wait", lambda _: None)
    monkeypatch.setattr(retry, "LONGEST_REFUSAL", 0)
    with pytest.raises(
        CdtrackError, match=r"One call to MLflow keeps failing, though others work: .* is not there"
    ):
        retry.mlflow(store.put_shared, "other", b"other")


def test_a_worker_refuses_an_experiment_that_keeps_artifacts_on_its_own_disk(
    database, mlflow, cdtrack, tmp_path, monkeypatch
):
    monkeypatch.setattr(artifacts, "CELLS", "on-disk")
    audit.client(database).create_experiment("on-disk", str(tmp_path))
    assert "--artifacts-destination" in cdtrack(*DRAIN, status=1).stderr
    assert audit.value(database, "SELECT count(*) FROM workers") == 0


def test_a_worker_refuses_another_store_than_the_teams(database, study, cdtrack, monkeypatch):
    study()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mine.db")
        assert "Unset the variable" in cdtrack(*DRAIN, status=1).stderr
    execute(database, "UPDATE cdtrack.stores SET host = :host", host=f"not-{socket.gethostname()}")
    assert "cannot write" in cdtrack(*DRAIN, status=1).stderr
    assert audit.value(database, "SELECT count(*) FROM workers") == 0


def test_an_experiment_deleted_under_a_worker_stops_it_at_no_cost(database, study, worker, drain, tmp_path):
    study()
    gate = Gate(tmp_path / "gate", WAVE)
    stopped = worker(prelude=gate)
    gate.reached_by(stopped)
    client = audit.client(database)
    experiment = client.get_experiment_by_name("cdtrack").experiment_id
    client.delete_experiment(experiment)
    try:
        gate.open()
        assert stopped.wait() == 1
    finally:
        client.restore_experiment(experiment)
    assert f"mlflow experiments restore -x {experiment}" in stopped.output
    assert audit.outcomes(database) == {"preempted": 4}


def test_dictionaries_in_the_earlier_store_are_used_after_a_move(
    database, running_server, study, drain, cdtrack
):
    study(objectives=["reconstruction"])
    assert any("svd" in stage for stage in drain().stages)
    running_server.start()
    cdtrack("db", "mlflow", running_server.uri, "--no-login")
    study()
    worked = drain()
    assert (worked.done, len(audit.runs(database))) == (4, 4)
    assert not [stage for stage in worked.stages if "svd" in stage]


def test_a_server_without_a_login_is_refused_unless_that_is_meant(database, running_server, cdtrack):
    running_server.start()
    assert "asks for no login" in cdtrack("db", "mlflow", running_server.uri, status=1).stderr
    assert "No store is recorded" in cdtrack("db", "mlflow").stderr
    cdtrack("db", "mlflow", running_server.uri, "--no-login")
    [check] = (row for row in json.loads(cdtrack("doctor", "--json").stdout) if row["check"] == "mlflow")
    assert check["state"] == "warning"
    assert "asks for no login" in check["detail"]


def test_nobody_waits_for_an_earlier_store_that_is_gone(mlflow):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gone = address(f"http://127.0.0.1:{closed.getsockname()[1]}")
        archive = artifacts.Archive([address(mlflow.uri), gone])
        with pytest.raises(CdtrackError, match="earlier store") as raised:
            archive.get(Artifact("0" * 32, "file", "0" * 64))
    assert not isinstance(raised.value, artifacts.StoreDown | artifacts.Damaged)


def test_workers_that_start_together_can_keep_mlflows_tables_in_the_same_database(
    database, study, worker, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database.url.render_as_string())
    study()
    fleet = [worker("--drain") for _ in range(2)]
    wait_until(lambda: None not in [one.status for one in fleet] or "Waiting" in fleet[0].output)
    assert [one.status for one in fleet] == [0, 0], fleet[0].output
    assert audit.value(database, "SELECT count(*) FROM public.runs WHERE name LIKE 'tiny%'") == 8
    audit.check(database)


def test_a_short_soak_loses_and_changes_nothing(running_server, tmp_path):
    """Each kind of fault has a test of its own. This one keeps the soak's script working."""
    running_server.start()
    options = {"kinds": ["SIGKILL", "deleted artifact"], "objectives": ["reconstruction", "downstream"]}
    report = soak.soak(tmp_path, running_server, seed=0, faults=2, workers=2, checkpoints=3, **options)
    assert report.cells == 12
    assert report.faults.total() >= 1
    assert report.difference < soak.TOLERANCE


def test_a_workers_own_full_disk_stops_it_at_no_cost_instead_of_being_waited_for(
    database, study, cdtrack, monkeypatch
):
    study()
    replacing = files.replacing
    monkeypatch.setattr(files, "replacing", lambda _: replacing(Path("/dev/full")))
    assert "finds no room" in cdtrack(*DRAIN, status=1).stderr
    assert audit.value(database, "SELECT sum(failures) FROM cells") == 0
    assert set(audit.states(database)) == {"pending"}
