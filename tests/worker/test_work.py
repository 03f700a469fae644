"""A worker on a good day."""

import re
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
import safetensors.numpy

from cdtrack.db import matchings
from cdtrack.db.statement import execute
from cdtrack.domain.store import address
from cdtrack.tracking import artifacts
from cdtrack_runner.engine.dictionaries import dictionary
from cdtrack_runner.worker import loop, retry, timings
from tests.support import audit, fits, tiny
from tests.support.mishaps import FIT, Gate
from tests.support.services import wait_until


@pytest.mark.usefixtures("brief_fits")
def test_each_cell_has_one_run_with_its_coordinates_measures_curve_and_files(
    database, study, drain, tmp_path
):
    study(objectives=["downstream", "transfer"], models=one_layer(tmp_path))
    assert drain().done == 4
    audit.check(database)

    client, runs = audit.client(database), {run.info.run_id: run for run in audit.runs(database)}
    assert len(runs) == 4
    assert audit.value(database, "SELECT count(*) FROM cell_results") == 4
    for run_id, cell_id, checkpoint, objective, kl, k in audit.rows(
        database, "SELECT mlflow_run_id, cell_id, checkpoint, objective, kl, k FROM cell_results"
    ):
        run = runs[run_id]
        assert run.info.run_name == f"tiny {checkpoint} layer 1 svd {objective}"
        coordinates = {
            "study": "tiny",
            "checkpoint": checkpoint,
            "layer": "1",
            "penalty": "0.001",
            "seed": "0",
        }
        assert coordinates.items() <= run.data.params.items()
        assert run.data.metrics["kl"] == kl
        [file] = client.list_artifacts(run_id)
        own = safetensors.numpy.load_file(client.download_artifacts(run_id, file.path, str(tmp_path)))
        curve = client.get_metric_history(run_id, "loss_curve")
        assert len(curve) == 4
        assert [point.value for point in sorted(curve, key=lambda p: p.step)] == own["loss_curve"].tolist()
        gates = audit.rows(
            database, "SELECT gate FROM concept_scores WHERE cell_id = %s ORDER BY concept", cell_id
        )
        assert own["gates"].tolist() == pytest.approx([gate for (gate,) in gates], rel=1e-6)
        assert own["kl"].shape == (16,)
        assert own["kl"].mean() == pytest.approx(kl, rel=1e-5)
        assert (own["alignment"].shape == (k, k)) if objective == "transfer" else ("alignment" not in own)

    for table, keys in (
        ("dictionaries", {"atoms", "offset", "codes.train", "codes.calibration", "codes.test"}),
        ("token_ids", {"train.input_ids", "calibration.input_ids", "test.input_ids"}),
    ):
        file = audit.local_file(database, audit.value(database, f"SELECT artifact_id FROM {table}"))
        assert keys <= safetensors.numpy.load_file(file).keys()


def test_a_worker_claims_no_more_than_its_group_size(database, study, cdtrack):
    study()
    cdtrack("work", "--drain", "--device", "cpu", "--group-size", 3)
    assert audit.rows(database, "SELECT group_size, count(*) FROM attempts GROUP BY 1 ORDER BY 1") == [
        (1, 2),
        (3, 6),
    ]


def test_a_quiet_worker_says_only_what_it_has_finished(database, study, cdtrack):
    study()
    assert "took 1 cell." in cdtrack("work", "--device", "cpu", "--max-cells", 1).stderr
    [line] = cdtrack("work", "--device", "cpu", "--max-cells", 1, "--quiet").stderr.splitlines()
    assert line.startswith("This worker finished 1 ")


def one_layer(folder, steps=(10, 20)):
    tiny.save_run(folder / "run", steps)
    return [{"name": "tiny", "path": "run", "layers": [1]}]


def test_workers_that_fit_one_dictionary_at_once_both_use_the_first(
    database, study, worker, drain, tmp_path, monkeypatch
):
    study(models=one_layer(tmp_path, [10]))
    gate = Gate(tmp_path / "gate", FIT)
    slow = worker("--max-cells", 1, prelude=gate)
    gate.reached_by(slow)

    # On another machine a fit may come out otherwise. This one has four times the energy.
    def fit(method, activations, *others, plain=dictionary.fit):
        fitted, quality = plain(
            method, {split: -2 * values for split, values in activations.items()}, *others
        )
        return fitted, quality

    monkeypatch.setattr(dictionary, "fit", fit)
    loop.work(database, loop.Options("cpu", max_cells=1))
    gate.open()
    assert slow.wait() == 0

    assert audit.value(database, "SELECT count(DISTINCT worker_id) FROM attempts") == 2
    assert audit.value(database, "SELECT count(*) FROM dictionaries") == 1
    energies = audit.rows(
        database, "SELECT array_agg(energy ORDER BY concept) FROM concept_scores GROUP BY cell_id"
    )
    assert energies[0] == energies[1]
    audit.check(database)


def test_four_workers_load_each_of_eight_checkpoints_but_the_last_at_most_twice_on_average(
    database, study, worker, tmp_path
):
    models = one_layer(tmp_path, range(1, 9))
    fleet = [worker("--lease", 30, prelude=fits.shorten) for _ in range(4)]
    for one in fleet:
        one.wait_for("is ready")
    study(objectives=["reconstruction", "transfer"], models=models)
    wait_until(lambda: audit.states(database) == {"done": 16}, lambda: fleet[0].output)
    loads = Counter(re.findall(r"Loaded .*checkpoint-(\d)", "".join(one.output for one in fleet)))
    assert set(loads) == set("12345678")
    assert sum(loads[step] for step in "1234567") / 7 <= 2, loads


def test_max_cells_stops_after_that_many(database, study, cdtrack):
    study()
    cdtrack("work", "--device", "cpu", "--max-cells", 5)
    assert audit.states(database) == {"done": 5, "pending": 3}
    assert audit.outcomes(database) == {"done": 5}
    audit.check(database)


def test_a_worker_given_a_study_takes_no_other_cell(database, study, cdtrack):
    study(name="theirs", objectives=["reconstruction"], priority=9)
    study(name="mine", objectives=["downstream"])
    assert "There is no study called 'min'" in cdtrack("work", "--study", "min", status=1).stderr
    ended = cdtrack("work", "--device", "cpu", "--drain", "--study", "mine")
    assert re.search(
        r"finished 4 cells in \d+ s: computing \d+%, loading \d+%, database \d+%, MLflow \d+%", ended.stderr
    )
    assert ended.stdout == ""
    assert audit.rows(database, "SELECT DISTINCT study, state FROM cell_status ORDER BY 1") == [
        ("mine", "done"),
        ("theirs", "pending"),
    ]


@pytest.mark.parametrize("flag", ["--lease", "--memory", "--disk", "--max-cells"])
@pytest.mark.parametrize("value", ["nan", "inf", "-1"])
def test_a_senseless_limit_is_refused(cdtrack, flag, value):
    assert flag in cdtrack("work", flag, value, status=2).stderr


def test_draining_an_empty_queue_ends_at_once(database, cdtrack):
    assert "finished 0 cells" in cdtrack("work", "--device", "cpu", "--drain").stderr


def test_a_shift_accounts_for_its_time_and_its_loads(database, study, drain):
    study()
    start = time.perf_counter()
    worked = drain()
    assert 0 < sum(worked.seconds.values()) <= time.perf_counter() - start
    assert all(worked.seconds[kind] > 0 for kind in ("computing", "loading", "database", "MLflow"))
    assert sum(worked.stages.values()) == pytest.approx(worked.seconds["computing"])
    assert {"reading train", "fitting masks"} <= worked.stages.keys()
    newest_first = audit.rows(database, "SELECT checkpoint_id FROM study_checkpoints ORDER BY step DESC")
    assert [(one,) for one in worked.loads] == newest_first


def test_a_moment_counts_once_for_the_innermost_kind(monkeypatch):
    clock = [0]

    def tick(seconds):
        clock[0] += seconds

    monkeypatch.setattr(timings, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    times = timings.Timings()
    with times.counting():
        times.begin_stage("reading")
        tick(1)
        with timings.spent_on("loading"):
            tick(2)
            retry.database(tick, 4)
        tick(8)
        times.begin_stage("fitting")
        retry.mlflow(tick, 16)
        tick(32)
    assert times.seconds == {"computing": 41, "loading": 2, "database": 4, "MLflow": 16, "waiting": 0}
    assert times.stages == {"starting": 0, "reading": 9, "fitting": 32}


@pytest.mark.parametrize("order", [(1, 2, 3, 4), (3, 1, 4, 2), (2, 4, 3, 1)])
def test_concepts_are_matched_whatever_the_order_in_which_checkpoints_finish(
    database, study, tmp_path, order
):
    study(objectives=["reconstruction"], models=one_layer(tmp_path, (1, 2, 3, 4)))
    for step in order:
        execute(
            database,
            "UPDATE cdtrack.cells c SET priority = 1 FROM cdtrack.study_cells g WHERE g.cell_id = c.id AND step = :step",
            step=step,
        )
        loop.work(database, loop.Options("cpu", max_cells=1))
    assert matched_steps(database) == {(1, 2), (2, 3), (3, 4), (1, 3), (1, 4)}
    assert matchings.due(database, None) is None
    assert audit.value(database, "SELECT count(DISTINCT (earlier_id, later_id)) FROM matched_concepts") == 5


def test_a_study_made_of_finished_cells_gets_its_own_matchings(database, study, drain, tmp_path):
    [model] = one_layer(tmp_path, (1, 2, 3, 4))
    study(objectives=["reconstruction"], models=[model])
    drain()
    fewer = model | {"checkpoints": ["checkpoint-2", "checkpoint-4"]}
    assert study(name="fewer", objectives=["reconstruction"], models=[fewer]).added == 0
    assert (2, 4) not in matched_steps(database)
    assert drain().loads == []
    assert (2, 4) in matched_steps(database)


def matched_steps(engine):
    steps = dict(
        audit.rows(engine, "SELECT dictionary_id, step FROM results JOIN study_cells USING (cell_id)")
    )
    return {(steps[a], steps[b]) for a, b in audit.rows(engine, "SELECT earlier_id, later_id FROM matchings")}


@pytest.mark.usefixtures("brief_fits")
def test_transfer_needs_no_weights_of_a_source_whose_dictionaries_are_stored(
    database, study, drain, tmp_path
):
    models = one_layer(tmp_path)
    study(objectives=["reconstruction"], models=models)
    drain()
    study(objectives=["reconstruction", "transfer"], models=models)
    shutil.rmtree(tmp_path / "run/checkpoint-10")
    assert drain().done == 2


def test_a_new_local_store_survives_an_interrupted_start_and_leaves_the_working_folder_alone(
    tmp_path, monkeypatch
):
    from alembic import command

    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    where = address(f"sqlite:///{tmp_path}/a store/runs.db")

    def interrupted(config, _revision, upgrade=command.upgrade):
        upgrade(config, "+5")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", interrupted)
        with pytest.raises(KeyboardInterrupt):
            artifacts.Store(where).prepare()
    assert not where.sqlite_file.exists()
    store = artifacts.Store(where)
    store.prepare()
    for file in (
        store.put_shared("ids", b"x"),
        *store.open_cells([artifacts.CellRun("run", {}, {}, [], b"x")]),
    ):
        assert store.get(file) == b"x"
    assert len(list((tmp_path / "a store/artifacts").rglob("*.safetensors"))) == 2
    assert not list(Path().iterdir())
