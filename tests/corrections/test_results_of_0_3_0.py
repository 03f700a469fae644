"""The upgrade corrects what 0.3.0 stored wrongly, and nothing else."""

import numpy as np
import pandas as pd
import pytest
import transformers

import cdtrack as package
from cdtrack import corrections
from tests.support import tiny, worded
from tests.support.releases import RECORDS, recorded, restored

RELEASE = RECORDS / "ca3f991"
PLACE = ["study", "task", "site", "checkpoint", "layer", "method", "objective", "penalty", "seed"]
SHARES = ("faithfulness", "faithfulness_random", "necessity", "necessity_random")
ENDS = r"_(low|high)$"
CORRECTED = ("cells", "retractions", "results", "task_results", "concept_effects", "withdrawn_measures")


@pytest.fixture
def stored(server, tmp_path, request):
    """Not yet upgraded, unless the test also asks for `db`."""
    with restored(RELEASE, server, tmp_path, upgraded="db" in request.fixturenames) as stored:
        yield stored


@pytest.fixture
def db(stored):
    with package.connect() as db:
        yield db


def not_local(stored):
    masks = recorded(stored.views()["fisher_comparison"])
    assert 0 < masks.is_local.sum() < len(masks)
    return set(masks.cell_id[~masks.is_local])


def test_only_leaked_misfit_and_non_local_cells_are_retracted_and_enqueueing_again_replaces_them(
    stored, db, cdtrack
):
    wrong = set(recorded(stored.views()["cell_results"], ["leaky", "misfit"]).cell_id)
    assert set(db.query("SELECT cell_id FROM retractions").cell_id) == wrong | not_local(stored)
    assert "worse than the mean" in db.view("cell_results", "misfit").retracted.item()

    def rows():
        return [stored.execute(f"SELECT t::text FROM cdtrack.{table} t ORDER BY 1") for table in CORRECTED]

    before = rows()
    with db.engine.begin() as connection:
        corrections.apply(connection)
    assert rows() == before

    assert db.enqueue(stored.root / "fisher.toml").added == len(not_local(stored))
    cdtrack("work", "--drain", "--study", "fisher")
    cdtrack("db", "upgrade")
    cells = db.view("cell_results", "fisher")
    assert (len(cells), cells.retracted.isna().all()) == (16, True)
    assert db.query("SELECT max(refining_steps) AS steps FROM results").steps[0] > 0


@pytest.mark.usefixtures("brief_fits")
def test_its_intervals_become_those_of_a_fresh_run_and_the_old_ends_are_kept(stored, db, database, cdtrack):
    before = recorded(stored.views()["cell_results"]).drop_duplicates("cell_id").set_index("cell_id")
    aside = db.query("SELECT * FROM withdrawn_measures WHERE measure NOT LIKE 'effect%'")
    old_ends = before.filter(regex=ENDS).filter(regex="^(?!task_accuracy)").stack().dropna()
    kept = aside.set_index(["cell_id", "measure"]).value
    assert kept[old_ends.index].tolist() == old_ends.tolist()

    fresh = package.Database(database)
    file = stored.root / "task.toml"
    file.write_text(file.read_text().replace('"pairs.jsonl"', '"pairs.jsonl", ablation = "zero"'))
    fresh.enqueue(file)
    cdtrack("pause", "task", "--objective", "transfer")
    cdtrack("pause", "task", "--checkpoint", "checkpoint-20")
    cdtrack("work", "--drain")
    for view, keys in (("cell_results", PLACE), ("concept_results", [*PLACE, "concept"])):
        expected, widened = (
            source.view(view, "task").fillna({"task": ""}).set_index(keys).filter(regex=ENDS).astype(float)
            for source in (fresh, db)
        )
        # This model has no behaviour, and so no shares of one. The next test has those.
        assert all(name.startswith(SHARES) for name in expected.columns[expected.isna().all()])
        pd.testing.assert_frame_equal(widened.loc[expected.index], expected, rtol=5e-3, atol=1e-7)


def test_the_intervals_of_a_tasks_shares_are_widened_as_its_logit_differences_is(stored, cdtrack):
    ends = ("", "_low", "_high")
    copies = ", ".join(f"{share}{end} = logit_diff_clean{end}" for share in SHARES for end in ends)
    stored.execute(f"UPDATE cdtrack.task_results SET {copies}")
    narrow = stored.execute("SELECT sum(necessity_high - necessity_low) FROM cdtrack.task_results")[0][0]
    cdtrack("db", "upgrade")
    with package.connect() as db:
        results = db.query("SELECT * FROM task_results")
    assert (results.necessity_high - results.necessity_low).sum() > narrow
    for share in SHARES:
        assert all(results[f"{share}{end}"].equals(results[f"logit_diff_clean{end}"]) for end in ends)


def test_an_archive_of_it_is_corrected_as_it_comes_in(stored, database, cdtrack):
    cdtrack("import", RELEASE / "fisher.zip")
    db = package.Database(database)
    assert set(db.query("SELECT cell_id FROM retractions").cell_id) == not_local(stored)
    assert db.query("SELECT * FROM withdrawn_measures WHERE measure = 'kl_high'").cell_id.nunique() == 16
    cdtrack("import", RELEASE / "leaky.zip")
    leaky = db.view("cell_results", "leaky")
    assert (len(leaky), leaky.retracted.notna().all(), leaky.kl.isna().all()) == (3, True, True)


def test_only_an_autoencoder_that_needed_rescaling_has_its_cells_retracted(stored, cdtrack):
    stored.execute(
        "UPDATE cdtrack.saved_dictionaries SET origin = 'JoshEngels/Mistral-7B-Residual-Stream-SAEs/mistral_7b_layer_8' "
        "WHERE origin LIKE '%misfit'"
    )
    cdtrack("db", "upgrade")
    retracted = stored.execute("SELECT cell_id FROM cdtrack.retractions WHERE reason LIKE '%rescale%'")
    assert [cell_id for (cell_id,) in retracted] == list(
        recorded(stored.views()["cell_results"], ["misfit"]).cell_id
    )


def test_results_on_single_tokens_keep_their_cells_curves_and_hashes(stored, db):
    before = recorded(stored.views()["task_curves"], ["task"]).sort_values(["site", "checkpoint"])
    assert db.enqueue(stored.root / "task.toml").added == 0
    after = db.view("task_curves", "task").sort_values(["site", "checkpoint"])
    for column in ("logit_diff", "accuracy", "n"):
        assert list(after[column]) == list(before[column])


@pytest.mark.parametrize("asks_for", ["long answers", "sentences"])
def test_a_task_that_was_scored_by_one_token_of_more_is_retracted_and_enqueueing_again_scores_them_all(
    stored, cdtrack, asks_for
):
    """0.3.0 stored the same ids and results for these rows as for the recorded ones, whose answers are one token."""
    file, rows = stored.root / "kept.toml", tiny.prompts(64)
    text = file.read_text().replace(', dtype = "bfloat16"', "")
    if asks_for == "long answers":
        stored.execute("UPDATE cdtrack.task_rows SET answer = answer || ' ba'")
        given = expected = [row | {"answer": f"{row['answer']} ba"} for row in rows]
    else:
        stored.execute(
            """UPDATE cdtrack.studies SET definition = jsonb_set(definition, '{tasks,0,good}', '"good"') WHERE name = 'kept'"""
        )
        expected = [row | {key: f"{row[key]} {row['suffix']}" for key in ("answer", "foil")} for row in rows]
        given = [{key: f"{row['prompt']} {row[key]}" for key in ("answer", "foil")} for row in expected]
        text = text.replace('"pairs.jsonl"', '"pairs.jsonl", good = "answer", bad = "foil"')
    tiny.write_rows(stored.root / "pairs.jsonl", given)
    file.write_text(text)

    cdtrack("db", "upgrade")
    with package.connect() as db:
        assert "scored only the first token" in db.view("cell_results", "kept").retracted.item()
        assert db.view("task_curves", "kept").accuracy.isna().all()
        assert db.view("cell_results", "task", task=None).retracted.isna().all()
        assert db.enqueue(file, replace=True).added == 1
        cdtrack("work", "--drain", "--study", "kept")
        cdtrack("db", "upgrade")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            stored.root / "run" / "checkpoint-30"
        ).float()
        tested = set(db.view("task_prompts", "kept", split="test").prompt)
        scores = [worded.score(model, row) for row in expected if row["prompt"] in tested]
        assert db.view("task_curves", "kept").logit_diff.item() == pytest.approx(np.mean(scores), abs=1e-4)
