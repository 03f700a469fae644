"""Enqueueing, following and pausing a study with tasks."""

import shutil

import pytest

from cdtrack.study.follow import Follower
from cdtrack_runner.worker import loop
from tests.support import tiny

ROWS = tiny.prompts()
CELLS = "SELECT coalesce(task, ''), count(*) FROM cell_status GROUP BY 1 ORDER BY 1"


@pytest.fixture
def task(folder):
    return lambda rows=ROWS, name="pairs", **keys: {
        "name": name,
        "path": tiny.write_rows(folder / f"{name}.jsonl", rows),
        **keys,
    }


def test_a_dry_run_shows_rows_as_the_model_reads_them_and_what_is_left_out_and_writes_nothing(
    enqueue, task, contents
):
    odd = [
        ROWS[0] | {"foil": ROWS[0]["answer"]},
        ROWS[1] | {"prompt": "ba zebra"},
        ROWS[2] | {"prompt": "ba " * 11 + "be"},
    ]
    first = {"prompt": "ba be", "answer": "bi bo", "foil": "bu"}
    before, printed = contents(), enqueue("--dry-run", tasks=[task([first, *odd, *ROWS], tokens=12)]).stdout
    assert contents() == before
    assert "97 of 100 rows are used" in printed
    assert "[CLS]| ba| be  →  ' bi| bo' against ' bu'" in printed
    for line, cause in enumerate(
        (
            "has an answer whose tokens are those of its foil, or begin them",
            "has a token that the tokenizer does not know",
            "is too long",
        ),
        2,
    ):
        assert f"pairs.jsonl, line {line}, which {cause}." in printed
    assert "on each task: methods svd; objectives task, transfer;" in printed
    assert "tiny has 26 cells: 26 would be added" in printed


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([*ROWS, {"prompt": "ba", "answer": "", "foil": "be"}], {}, "line 97, column 'answer', is empty"),
        (ROWS, {"tokens": 5}, "which is too long. The limit is 5 tokens"),
        (
            [row | {"group": number % 2} for number, row in enumerate(ROWS)],
            {},
            "its test split gets 0 usable rows",
        ),
        ([row | {"counterfactual": "ba"} for row in ROWS], {}, 'or set ablation = "mean"'),
        (ROWS, {"ablation": "counterfactual"}, "has no counterfactual prompts"),
        (ROWS[:20], {}, "`concepts` is 12, but its 10 train rows allow at most 10"),
    ],
)
def test_a_task_that_cannot_be_used_enqueues_nothing(refused, task, rows, keys, message):
    assert message in refused(
        tasks=[task(rows, **keys)], models=[{"name": "tiny", "path": "run", "concepts": 12}]
    )


def test_a_dry_run_shows_each_rows_scored_tokens_above_its_counterfactual(enqueue, task):
    first = {"prompt": "ba be", "answer": ["bi bo", "da"], "foil": "bu", "counterfactual": "ka ke"}
    rows = [first, *(row | {"counterfactual": row["prompt"][:-2] + "ba"} for row in ROWS)]
    rows[1]["counterfactual"] += " ba"
    printed = enqueue("--dry-run", tasks=[task(rows)]).stdout
    lines = [line.strip() for line in printed.splitlines()]
    place = lines.index("[CLS]| ka| ke  (its counterfactual)")
    assert lines[place - 1] == "[CLS]| ba| be  →  ' bi| bo', ' da' against ' bu'"
    assert "96 of 97 rows are used" in printed
    assert "The ablation is the counterfactual" in printed
    assert "line 2, which has a counterfactual with another number of tokens" in printed
    assert "The curve has 97." in printed


def test_what_would_mislead_gets_a_warning(enqueue, task):
    rows = [{"prompt": f" {row['prompt']}", "answer": "ba", "foil": "be"} for row in ROWS[:24]]
    said = enqueue("--dry-run", tasks=[task(rows)]).stderr
    for warning in (
        "ignores the prompt is right on 100%",
        "weighs as 6.0 groups",
        "24 prompts begin with a space",
    ):
        assert warning in said
    assert "Warning" not in enqueue("--dry-run", tasks=[task()]).stderr


def test_tasks_and_text_come_and_go_without_changing_each_others_cells(enqueue, task, sql):
    assert "16 added" in enqueue().stdout
    assert "10 added" in enqueue(tasks=[task()]).stdout
    assert sql(CELLS) == [("", 16), ("pairs", 10)]
    assert " 0 added" in enqueue(tasks=[task(ROWS[::-1], "renamed")], data=False).stdout
    assert sql(CELLS) == [("renamed", 10)]
    assert " 0 added" in enqueue(tasks=[task()], effects=True).stdout


@pytest.mark.parametrize(
    "change",
    [{"rows": ROWS[1:]}, {"bos": False}, {"splits": [0.4, 0.3, 0.3]}, {"fit_on": "data"}],
    ids=lambda one: min(one),
)
def test_a_changed_task_needs_replace_and_only_its_own_cells_are_new(enqueue, refused, task, change):
    enqueue(tasks=[task()])
    assert "the task pairs has other rows, or other" in refused(tasks=[task(**change)])
    # The curve has no dictionary.
    added = 8 if "fit_on" in change else 10
    assert f"26 cells: {added} added" in enqueue("--replace", tasks=[task(**change)]).stdout


def test_each_series_keeps_its_k_as_checkpoints_are_added(enqueue, task, train, sql):
    study = {"tasks": [task(), task(ROWS[1:], "shared", fit_on="data")], "objectives": "task"}
    budgets = "SELECT budget_id FROM series ORDER BY id"
    enqueue(**study)
    before = sql(budgets)
    train(30)
    assert "6 added" in enqueue(**study).stdout
    assert sql(budgets) == before
    assert len(set(before) - {None}) == 2


def test_steering_picks_a_task_or_the_plain_text(enqueue, task, cdtrack, sql):
    enqueue(tasks=[task(), task(ROWS[1:], "it's")])
    assert "4 cells paused" in cdtrack("pause", "tiny", "--task", "it's", "--layer", 0).stdout
    assert "16 cells cancelled" in cdtrack("cancel", "tiny", "--task", "").stdout
    held = sql("SELECT DISTINCT state, task FROM cell_status WHERE state <> 'pending' ORDER BY 1")
    assert held == [("cancelled", None), ("paused", "it's")]
    assert (
        "has no task 'pair'. It has: '', it's, pairs."
        in cdtrack("pause", "tiny", "--task", "pair", status=1).stderr
    )


def test_a_followed_run_keeps_what_either_task_has_of_a_deleted_checkpoint(
    database, folder, task, train, cdtrack, sql, monkeypatch
):
    monkeypatch.setattr("cdtrack_runner.engine.masks.objectives.transfer._STEPS", 2)
    models = [{"name": "tiny", "path": "run", "layers": [1], "concepts": 4}]
    tasks, objectives = [task(), task(ROWS[1:], "late")], ["task", "transfer"]
    follower = Follower(
        database, tiny.write_study(folder, data=False, tasks=tasks, models=models, objectives=objectives)
    )
    assert follower.poll().added == 8
    cdtrack("pause", "tiny", "--task", "late", "--checkpoint", "checkpoint-10")
    loop.work(database, loop.Options("cpu", drain=True))
    shutil.rmtree(folder / "run/checkpoint-10")
    train(30)
    assert follower.end(0.01).models[0].missed == []
    loop.work(database, loop.Options("cpu", drain=True))
    curves = sql(
        "SELECT task, array_agg(accuracy IS NOT NULL ORDER BY checkpoint_rank) FROM task_curves GROUP BY 1 ORDER BY 1"
    )
    assert curves == [("late", [True, True]), ("pairs", [True, True, True])]
    assert sql(CELLS) == [("late", 6), ("pairs", 9)]


def test_a_task_is_judged_as_the_model_reads_it(enqueue, task):
    def said(rows, **keys):
        return enqueue("--dry-run", tasks=[task(rows, **keys)], data=False).stderr

    one, other = {"answer": "ba", "foil": "be"}, {"answer": "be", "foil": "ba"}
    balanced = [row | pair for row, pair in zip(ROWS, [one, other] * 48, strict=True)]
    assert "Warning" not in said(balanced)
    unknown = [
        row | {"prompt": f"zebra {row['prompt']}"} if row["answer"] == "be" else row for row in balanced
    ]
    assert "ignores the prompt is right on 100%" in said(unknown)
    assert "192 rows give the model the same input" in said(
        [row | pair for row in ROWS for pair in (one, other)]
    )
    assert "a causal model reads none of those" in said([row | {"suffix": "ba " * 10} for row in ROWS])
    # With its prompt's last word moved into answer and foil, a row has another prompt and the same input.
    twins = [
        {"prompt": start, "answer": f"{last} {row['answer']}", "foil": f"{last} {row['foil']}"}
        for row in balanced
        for start, last in [row["prompt"].rsplit(" ", 1)]
    ]
    assert "the tokenizer reads them as it reads a row in an earlier split" in said(balanced + twins)


def test_a_task_that_comes_later_has_the_cells_that_it_has_alone(enqueue, task):
    small = task(name="small", splits=[0.2, 0.4, 0.4])
    enqueue(name="alone", tasks=[small], data=False)
    enqueue(tasks=[task()], data=False)
    assert "20 cells: 0 added" in enqueue(tasks=[task(), small], data=False).stdout
