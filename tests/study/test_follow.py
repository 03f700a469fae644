"""Training runs that add and delete checkpoints while they are studied."""

import shutil
import signal
import time

import pytest
import sqlalchemy as sa
import torch
import transformers

from cdtrack.db import control
from cdtrack.domain.errors import CdtrackError
from cdtrack.study import follow
from cdtrack.study.follow import Follower
from cdtrack.study.models import checkpoints
from cdtrack.study.text import passages
from tests.support import fits, mishaps, services, tiny
from tests.support.mishaps import disguised

MODEL = {"name": "tiny", "path": "run", "layers": [0, 2], "concepts": 4}
STUDY = {"objectives": ["downstream", "transfer"], "models": [MODEL]}
GRID = "SELECT checkpoint, objective, state, count(*) FROM cell_status GROUP BY 1, 2, 3"
MISSED = "SELECT step FROM missed_checkpoints ORDER BY 1"


@pytest.fixture
def start(folder, database):
    return lambda **changes: Follower(database, tiny.write_study(folder, **STUDY | changes))


@pytest.fixture
def grid(sql):
    """{(step, objective, state): cells}"""
    return lambda: {(int(label.split("-")[1]), *rest): count for label, *rest, count in sql(GRID)}


@pytest.fixture
def delete(folder):
    return lambda *steps: [shutil.rmtree(folder / f"run/checkpoint-{step}") for step in steps]


def whole(steps, objectives=("downstream", "transfer"), state="done"):
    return {(step, objective, state): 2 for step in steps for objective in objectives}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": [{"name": "tiny", "path": "run"}]}, "models[0] needs `concepts`"),
        ({"models": [MODEL | {"checkpoints": ["checkpoint-10"]}]}, "nothing to follow"),
        ({"models": [MODEL | {"path": "run/checkpoint-10"}]}, "nothing to follow"),
        ({"objectives": ["transfer"]}, "Add an objective"),
        ({"models": [MODEL | {"layers": [7]}]}, "has blocks 0 to 2"),
    ],
)
def test_a_study_that_cannot_be_followed_is_refused(refused, changes, message):
    assert message in refused("--follow", **STUDY | changes)


def test_checkpoints_join_once_written_and_transfer_waits_for_the_end(start, folder, train, grid, cdtrack):
    (folder / "run").rename(folder / "later")
    follower = start()
    assert follower.poll().cells == 0
    cdtrack("status", "tiny")
    (folder / "later").rename(folder / "run")
    follower.poll()
    state = train(30) / "trainer_state.json"
    state.unlink()
    assert follower.poll() is None
    assert grid() == whole([10, 20], ["downstream"], "pending")
    state.write_text("{}")
    assert follower.poll().added == 2
    train(40)
    assert follower.end(0).cells == 16
    assert grid() == whole([10, 20, 30, 40], state="pending")


def test_the_first_checkpoint_is_not_taken_before_its_state(start, folder, delete):
    delete(20)
    (folder / "run/checkpoint-10/trainer_state.json").unlink()
    follower = start()
    assert follower.poll().cells == 0
    with pytest.raises(CdtrackError, match="No checkpoint was written"):
        follower.end(0)


def test_following_gives_the_cells_of_a_plain_enqueue_and_other_models_need_not_wait(
    start, enqueue, train, sql
):
    both = [MODEL, {"name": "fixed", "path": "run/checkpoint-10", "layers": 1}]
    follower = start(models=both)
    follower.poll()
    assert sql("SELECT DISTINCT model FROM cell_status WHERE objective = 'transfer'") == ["fixed"]
    train(30)
    follower.end(0)
    assert "14 cells: 0 added" in enqueue(**STUDY | {"name": "plain", "models": both}).stdout
    assert sql("SELECT count(*) FROM cells") == [14]


def test_a_poll_reads_only_what_is_new(start, train, database, monkeypatch):
    follower, hashed, statements = start(), [], []
    follower.poll()
    digest = checkpoints.file_digest
    monkeypatch.setattr(
        checkpoints, "file_digest", lambda path: hashed.append(path.parent.name) or digest(path)
    )
    monkeypatch.setattr(passages, "sample", pytest.fail)
    sa.event.listen(database, "before_cursor_execute", lambda *given: statements.append(given))
    assert (follower.poll(), hashed) == (None, [])
    assert ["cdtrack.studies" in given[2] for given in statements if "FROM" in given[2]] == [True]
    train(30)
    follower.poll()
    assert set(hashed) == {"checkpoint-30"}


def test_a_checkpoint_deleted_while_it_is_hashed_does_not_stop_the_others(start, delete, grid, monkeypatch):
    digest = checkpoints.file_digest

    def overtaken(path):
        if path.parent.name == "checkpoint-10":
            delete(10)
        return digest(path)

    monkeypatch.setattr(checkpoints, "file_digest", overtaken)
    start().poll()
    assert grid() == whole([20], ["downstream"], "pending")


def test_a_checkpoint_that_no_worker_read_is_missed_until_it_is_put_back(
    start, train, delete, grid, sql, caplog
):
    follower = start()
    follower.poll()
    delete(10)
    follower.poll()
    train(30)
    follower.poll()
    assert (grid(), sql(MISSED)) == (whole([20, 30], ["downstream"], "pending"), [10])
    assert caplog.text.count("checkpoint-10 was deleted before a worker read it") == 1
    assert sql("SELECT step, checkpoint_rank FROM study_checkpoints ORDER BY 1") == [(20, 0), (30, 1)]
    assert sql("SELECT count(*) FROM cells WHERE priority IS NOT NULL") == [4]
    train(10)
    follower.poll()
    assert (len(grid()), sql(MISSED)) == (3, [])


@pytest.mark.usefixtures("brief_fits")
def test_what_is_left_of_deleted_checkpoints_survives_a_restart(
    start, train, delete, grid, sql, cdtrack, enqueue
):
    train(30)
    start().poll()
    # 30 is finished, 20 has one layer of two, and 10 is gone when a worker comes to it.
    cdtrack("work", "--drain", "--max-cells", 3)
    train(40)
    delete(10, 20, 30)
    cdtrack("work", "--drain", status=1)
    assert grid()[10, "downstream", "failed"] == 2

    start().end(0)
    cdtrack("work", "--drain")
    left = whole([30, 40]) | {(20, "downstream", "done"): 1, (20, "transfer", "done"): 1}
    assert (grid(), sql(MISSED)) == (left, [10])
    # The layer that 20 lacks has no whole trajectory, and no other checkpoint stands in for it.
    assert sql("SELECT count(*), count(cell_id) FROM planned_results") == [(12, 10)]
    assert sql("SELECT n FROM transfer_endpoints") == [1]
    assert sql(
        "SELECT DISTINCT checkpoint_rank FROM lineage((SELECT name FROM studies), 0) WHERE checkpoint = 'checkpoint-40'"
    ) == [2]

    # Other settings have no results there, and ask for nothing that could only fail.
    assert (
        "missed checkpoint-10, checkpoint-20, checkpoint-30"
        in enqueue("--set-aside", **STUDY, generation=1).stdout
    )
    assert grid() == whole([40], state="pending")
    enqueue(**STUDY)
    assert (grid(), sql(MISSED)) == (left, [10])


def test_a_deleted_last_checkpoint_cannot_be_the_target_of_transfer(
    start, train, delete, grid, cdtrack, caplog
):
    follower = start()
    follower.poll()
    cdtrack("work", "--drain")
    train(30)
    follower.poll()
    delete(30)
    follower.end(0)
    assert grid() == whole([10, 20], ["downstream"]) | whole([10, 20], ["transfer"], "pending")
    delete(20)
    follower.end(0)
    assert grid() == whole([10, 20], ["downstream"])
    assert "no transfer cells, since its last checkpoint, checkpoint-20, has been deleted" in caplog.text


def test_the_end_waits_for_a_worker_that_may_hold_a_deleted_checkpoint(start, delete, grid, sql, monkeypatch):
    follower = start()
    follower.poll()
    sql("""UPDATE cells SET state = 'running', lease_ends_at = 'infinity'
           WHERE id IN (SELECT cell_id FROM study_cells WHERE step = 10)""")
    delete(10)
    follower.poll()
    assert (grid()[10, "downstream", "running"], sql(MISSED), follower.poll()) == (2, [], None)
    dies = "UPDATE cells SET lease_ends_at = now() WHERE state = 'running'"
    monkeypatch.setattr(follow.time, "sleep", lambda _: sql(dies))
    follower.end(0)
    assert (grid(), sql(MISSED)) == (whole([20], state="pending"), [10])


def test_a_disk_or_database_that_is_away_for_a_while_loses_nothing(
    start, folder, train, grid, sql, server, database, monkeypatch, caplog
):
    follower, shown = start(), []

    def allow(connections):
        with server.admin.connect() as admin:
            admin.exec_driver_sql(f"ALTER DATABASE {database.url.database} ALLOW_CONNECTIONS {connections}")
        database.dispose()

    def events():
        (folder / "run").rename(folder / "away")
        yield
        assert grid() == whole([10, 20], ["downstream"], "pending")
        (folder / "away").rename(folder / "run")
        train(30)
        allow(False)
        yield
        allow(True)
        yield

    pauses = events()
    monkeypatch.setattr(follow.time, "sleep", lambda _: next(pauses))
    with pytest.raises(StopIteration):
        follower.watch(0, shown.append)
    assert [summary.cells for summary in shown] == [4, 6]
    assert "Trying again" in caplog.text


def test_a_ctrl_c_that_a_library_turns_into_an_error_still_ends_the_run(enqueue, grid, monkeypatch):
    monkeypatch.setattr(Follower, "poll", lambda _: disguised(signal.SIGINT, RuntimeError("half done")))
    assert "Ending the run" in enqueue("--follow", **STUDY).stderr
    assert grid() == whole([10, 20], ["downstream", "transfer"], "pending")


def test_a_new_run_in_the_same_folder_is_not_mixed_with_the_old(enqueue, train, delete, sql):
    enqueue(**STUDY)
    delete(10, 20)
    train(5, weights=30)
    enqueue(**STUDY)
    assert (sql("SELECT step FROM study_checkpoints"), sql(MISSED)) == ([5], [])


def test_a_run_that_resumes_from_an_earlier_checkpoint_keeps_its_past(enqueue, train, delete, sql):
    train(30)
    enqueue(**STUDY)
    delete(10)
    train(30, weights=40)
    assert ": 6 added" in enqueue(**STUDY).stdout
    assert sql(MISSED) == [10]


def test_a_follower_does_not_take_a_study_back_from_its_next_owner(start, enqueue, folder, database, train):
    follower = Follower(database, tiny.write_study(folder, **STUDY), replace=True)
    follower.poll()
    enqueue("--replace", **STUDY, mask={"steps": 2})
    train(30)
    with pytest.raises(CdtrackError, match="steps was 2"):
        follower.poll()


def test_a_priority_that_is_set_while_following_stays(start, database, train, sql):
    follower = start(priority=1)
    follower.poll()
    control.set_priority(database, "tiny", 7)
    train(30)
    follower.poll()
    assert sql("SELECT priority, count(*) FROM cells GROUP BY 1") == [(7, 6)]


@pytest.mark.xdist_group("processes")
@pytest.mark.usefixtures("quick_garbage_collection")
def test_a_follower_and_a_worker_keep_up_with_trainer(tmp_path, database, sql, grid):
    study = tiny.write_study(tmp_path, **STUDY)
    children, workers = [], []

    def follow():
        arguments = ("enqueue", study, "--follow", "--interval", 0.1)
        children.append(services.Command(tmp_path / "log", *arguments, prelude=mishaps.answer_own_questions))

    def wait_for(condition):
        deadline = time.monotonic() + 900
        while not condition():
            alive = all(child.status is None for child in children + workers)
            assert alive and time.monotonic() < deadline, (tmp_path / "log").read_text()  # noqa: PT018
            time.sleep(0.2)

    class Pace(transformers.TrainerCallback):
        """Stands for the time that training takes. The worker comes too late for the first checkpoint."""

        def on_save(self, args, state, control, **_):
            step = state.global_step
            wait_for(lambda: any(key[0] == step for key in grid()))
            if step == 6:
                workers.append(services.Worker(tmp_path / "log", "--study", "tiny", prelude=fits.shorten))
            if step >= 6:
                wait_for(lambda: {key[2] for key in grid()} == {"done"})
            if step == 8:
                children.pop().stop()
                follow()
            assert not any(key[1] == "transfer" for key in grid())

    ids = torch.randint(5, tiny.VOCABULARY, (24, 12), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=12,
        save_steps=2,
        save_total_limit=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        tiny.model(),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        processing_class=tiny.tokenizer(),
        callbacks=[Pace()],
    )
    try:
        follow()
        trainer.train()
        trainer.save_model()
        follower = children.pop()
        follower.send(signal.SIGINT)
        assert follower.wait() == 0
        wait_for(lambda: {key[2] for key in grid()} <= {"done", "failed"})
    finally:
        for child in children + workers:
            child.stop()

    assert sorted(path.name for path in tmp_path.glob("run/checkpoint-*")) == [
        "checkpoint-10",
        "checkpoint-12",
    ]
    assert (grid(), sql(MISSED)) == (whole([4, 6, 8, 10, 12]), [2])
    assert sql("SELECT count(*) FROM cells WHERE objective = 'transfer'") == [10]
    assert "tiny missed checkpoint-2" in (tmp_path / "log").read_text()
