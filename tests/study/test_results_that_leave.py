"""Results of checkpoints that a run has deleted, when the study or the run changes."""

import json
import os
import shutil
import time

import pytest

from cdtrack.db import cells
from cdtrack.domain.errors import CdtrackError
from cdtrack.study.follow import Follower
from tests.support import studies, tiny
from tests.support.studies import MODEL, PURGE, WORK

MEASURED_K = {"name": "tiny", "path": "run", "layers": [1]}


@pytest.fixture
def write(folder):
    return lambda **keys: studies.write(folder, **{"name": "tiny"} | keys)


@pytest.fixture
def curve(sql):
    return lambda: sql("SELECT step, cell_id, kl FROM cell_results ORDER BY step")


@pytest.fixture
def rotate(folder):
    return lambda *steps: [shutil.rmtree(folder / f"run/checkpoint-{step}") for step in steps]


@pytest.fixture
def steps(sql):
    return lambda: sql("SELECT step FROM study_checkpoints ORDER BY checkpoint_rank")


def test_a_run_keeps_its_deleted_checkpoints_when_it_is_moved_or_renamed(
    write, cdtrack, train, rotate, curve, folder, database
):
    cdtrack("enqueue", write(models=[MEASURED_K]))
    train(30), train(40)
    cdtrack("enqueue", write(models=[MEASURED_K]))
    cdtrack(*WORK)
    before = curve()
    provenance = [cells.provenance(database, cell_id) for _, cell_id, _ in before]
    # K was measured on the second.
    rotate(10, 20)
    (folder / "run").rename(folder / "moved")
    for model in ({"path": "moved"}, {"path": "moved", "name": "renamed"}):
        assert "0 added, 4 already done" in cdtrack("enqueue", write(models=[MEASURED_K | model])).stdout
    assert curve() == before
    shutil.copytree(folder / "moved", folder / "copy")
    cdtrack("enqueue", studies.write(folder, "other", models=[MEASURED_K | {"path": "copy"}]))
    assert [cells.provenance(database, cell_id) for _, cell_id, _ in before] == provenance


def test_an_edit_that_drops_them_needs_consent_and_can_be_undone_after_gc(
    write, cdtrack, train, rotate, curve, folder, contents, sql
):
    train(30)
    cdtrack("enqueue", write(models=[MEASURED_K]))
    cdtrack(*WORK)
    before = curve()
    rotate(10, 20)
    train(40)
    tiny.save_run(folder / "another", (15,), seed=100)
    edits = [
        {"data": {"train": 24}},
        {"mask": {"steps": 3}},
        {"generation": 1},
        {"models": [MEASURED_K | {"layers": [0]}]},
        {"models": [MEASURED_K | {"path": "another"}]},
        {"models": [MEASURED_K | {"name": "other", "path": "another"}]},
    ]
    for edit in edits:
        edited, unchanged = write(**{"models": [MEASURED_K]} | edit), contents()
        refusal = cdtrack("enqueue", edited, "--replace", status=1).stderr
        assert "2 results would leave" in refusal
        assert "tiny: checkpoint-20, checkpoint-10" in refusal
        assert contents() == unchanged
        assert "keeps 2 of them" in cdtrack("enqueue", edited, "--replace", "--set-aside").stdout
        assert (
            sql("SELECT step, cell_id, kl FROM set_aside_results WHERE reason = 'dropped' ORDER BY 1")
            == before[:2]
        )
        if edit is edits[-1]:
            cdtrack(*PURGE)
        cdtrack("enqueue", write(models=[MEASURED_K]), "--replace")
        assert (curve()[:2], sql("SELECT * FROM set_aside_results")) == (before[:2], [])

    cdtrack("enqueue", write(generation=1), "--set-aside")
    cdtrack("delete", "tiny", "--set-aside", "--yes")
    assert "with 2 results" in cdtrack(*PURGE).stdout


def test_a_list_may_name_checkpoints_that_the_run_has_deleted(write, cdtrack, train, rotate, curve, folder):
    cdtrack("enqueue", write())
    cdtrack(*WORK)
    before = curve()
    train(30)
    rotate(10, 20)
    (folder / "run").rename(folder / "moved")
    # Nothing shows that it is the same run.
    assert "list them" in cdtrack("enqueue", write(models=[MODEL | {"path": "moved"}]), status=1).stderr
    listed = MODEL | {"path": "moved", "checkpoints": [f"checkpoint-{step}" for step in (10, 20, 30)]}
    assert "1 added, 2 already done" in cdtrack("enqueue", write(models=[listed])).stdout
    assert curve() == before
    assert "3 cells: 0 added" in cdtrack("enqueue", write(models=[MODEL | {"path": "moved"}])).stdout


def test_a_run_that_shares_only_its_beginning_gets_none_of_anothers_later_checkpoints(
    write, cdtrack, train, rotate, folder, steps
):
    cdtrack("enqueue", write())
    rotate(20)
    train(30, weights=40)
    (folder / "run").rename(folder / "sibling")
    cdtrack("enqueue", write(models=[MODEL | {"path": "sibling"}]))
    assert steps() == [10, 30]


def test_saving_the_last_config_anew_loses_no_checkpoint(
    write, database, cdtrack, train, rotate, curve, folder
):
    train(30)
    follower = Follower(database, write())
    follower.poll()
    cdtrack(*WORK)
    before, config = curve(), folder / "run/checkpoint-30/config.json"
    rotate(10, 20)
    follower.poll()
    saved = config.read_text()
    config.write_text(json.dumps(json.loads(saved) | {"use_cache": False}))
    assert (follower.poll().cells, curve()) == (3, before[:2])
    cdtrack(*PURGE)
    config.write_text(saved)
    assert (follower.poll().cells, curve()) == (3, before)


@pytest.mark.parametrize("rotated", [(), (10, 30)])
def test_the_branch_that_a_rollback_abandons_leaves_the_curve_and_stays_readable(
    write, database, cdtrack, train, rotate, curve, folder, steps, sql, rotated
):
    train(30), train(40)
    follower = Follower(database, write())
    follower.poll()
    cdtrack(*WORK)
    before = curve()
    rotate(*rotated)
    for step in (25, 35, 45):
        tiny.save_checkpoint(folder / "run", step, tiny.model(seed=step))
        follower.poll()
    assert steps() == [10, 20, 25, 35, 45]
    cdtrack("enqueue", write())
    cdtrack(*PURGE)
    assert (steps(), curve()) == ([10, 20, 25, 35, 45], before[:2])
    assert (
        sql("SELECT step, cell_id, kl FROM set_aside_results WHERE reason = 'abandoned' ORDER BY 1")
        == before[2:]
    )
    assert "kl_recovered" in cdtrack("show", before[3][1]).stdout


@pytest.mark.parametrize("seconds_between", [1, 3600])
def test_a_follower_asks_for_a_list_if_nothing_is_left_from_which_the_run_could_have_resumed(
    write, database, train, rotate, folder, steps, seconds_between
):
    """The newcomer may then as well be a rotated checkpoint that was put back."""
    train(30)
    for file in (folder / "run").rglob("*"):
        os.utime(file, (time.time() - seconds_between,) * 2)
    follower = Follower(database, write())
    follower.poll()
    rotate(10, 20)
    tiny.save_checkpoint(folder / "run", 25, tiny.model(seed=25))
    with pytest.raises(CdtrackError, match="`checkpoints`"):
        follower.poll()
    assert steps() == [10, 20, 30]


def test_where_nobody_watched_the_rollback_enqueue_asks_for_a_list(write, cdtrack, train, folder, steps):
    train(30), train(40)
    cdtrack("enqueue", write())
    tiny.save_checkpoint(folder / "run", 25, tiny.model(seed=25))
    assert "`checkpoints`" in cdtrack("enqueue", write(), status=1).stderr
    assert steps() == [10, 20, 30, 40]


def test_a_follower_goes_on_under_a_new_name_and_stops_when_its_study_is_deleted(
    write, database, cdtrack, train, sql
):
    follower = Follower(database, write())
    follower.poll()
    cdtrack("rename", "tiny", "renamed")
    train(30)
    assert (follower.poll().cells, sql("SELECT name FROM studies")) == (3, ["renamed"])
    cdtrack("delete", "renamed", "--yes")
    train(40)
    for step in (follower.poll, lambda: follower.end(0)):
        with pytest.raises(CdtrackError, match="renamed has been deleted"):
            step()
    assert sql("SELECT name FROM studies") == []
