"""What 3c3d8f6 got wrong stays readable, is named, and is never reused as if right."""

import json

import pytest
import safetensors.numpy
import sqlalchemy as sa
from tokenizers import Tokenizer

import cdtrack as package
from cdtrack.corrections.intervals import TOO_NARROW
from cdtrack.db import queue
from cdtrack.db.statement import execute
from cdtrack.domain.errors import CdtrackError
from cdtrack.tracking.artifacts import Archive
from tests.support.releases import RELEASES, recorded


@pytest.fixture
def release():
    return next(path for path in RELEASES if path.name == "3c3d8f6")


@pytest.fixture
def doctor(cdtrack):

    def run():
        [found] = (row for row in json.loads(cdtrack("doctor", "--json").stdout) if row["check"] == "results")
        return found["detail"].splitlines()

    return run


def test_doctor_names_the_studies_with_wrong_results_and_no_other(stored, upgraded, doctor):
    lines = doctor()
    assert {line.partition(":")[0] for line in lines} == {"In bare, bare", "In extra, extra", "In leaky, run"}
    assert "tokenizer as it was saved" in lines[0]
    assert "self_attn.q_norm.weight" in lines[1]
    assert "they were not held out" in lines[-1]
    assert doctor() == lines

    before = recorded(stored.views()["cell_results"], ["bare", "extra", "leaky"])
    wrong = upgraded.view("cell_results").dropna(subset="retracted")
    assert wrong.kl.isna().all()
    kept = upgraded.query("SELECT cell_id, kl FROM results").set_index("cell_id").kl[wrong.cell_id]
    assert kept.to_dict() == before.set_index("cell_id").kl.to_dict()
    assert upgraded.cell(wrong.cell_id.min()).metadata["retracted"].startswith("cdtrack 0.1.0")


def test_verify_retracts_a_checkpoint_with_dropped_tensors(upgraded, cdtrack):
    [cell_id] = upgraded.view("cell_results", "extra").cell_id
    assert "q_norm" in cdtrack("verify", cell_id, status=1).stderr
    assert "q_norm" in upgraded.view("cell_results", "extra").retracted[0]


def test_doctor_does_not_take_a_mended_folder_for_the_one_that_was_measured(stored, upgraded, doctor):
    file = stored.root / "extra" / "model.safetensors"
    held = safetensors.numpy.load(file.read_bytes())
    safetensors.numpy.save_file({name: one for name, one in held.items() if "q_norm" not in name}, file)
    assert [line.partition(":")[0] for line in doctor() if "may have dropped tensors" in line] == ["In extra"]


def test_values_without_a_meaning_become_null_and_are_kept_aside(stored, upgraded, cdtrack):
    before = recorded(stored.views()["cell_results"], ["constant", "long"]).set_index("cell_id")
    aside = upgraded.query("SELECT * FROM withdrawn_measures")
    aside = aside[aside.reason != TOO_NARROW]
    now = upgraded.view("cell_results", ["constant", "long"]).set_index("cell_id")
    assert before.nmse.max() > 1e6
    assert set(aside.cell_id) == set(before.index)
    assert set(aside.measure) >= {"nmse", "kl_se", "kl_low", "kl_recovered_high"}
    for row in aside.itertuples():
        assert before.loc[row.cell_id, row.measure] == row.value
        assert now[row.measure].isna()[row.cell_id]
    assert now.kl.equals(before.kl)
    for cell_id in now.groupby("study").head(1).index:
        assert "agrees with the plain hook" in cdtrack("verify", cell_id).stdout


def test_enqueueing_again_gives_cells_with_the_saved_tokenizers_ids(stored, upgraded, cdtrack):
    [old] = upgraded.view("cell_results", "bare").cell_id
    assert upgraded.enqueue(stored.root / "bare.toml", dry_run=True).added == 1
    assert upgraded.enqueue(stored.root / "bare.toml").added == 1
    cdtrack("work", "--drain", "--study", "bare")
    # A study that has a corrected input keeps it through later upgrades.
    cdtrack("db", "upgrade")
    assert upgraded.enqueue(stored.root / "bare.toml").added == 0

    [new] = upgraded.view("cell_results", "bare", retracted=None).cell_id
    tokenizer = Tokenizer.from_file(str(stored.root / "bare" / "tokenizer.json"))
    right = [
        tokenizer.encode(text).ids for text in upgraded.view("study_passages", "bare", split="test").text
    ]

    def matches(cell_id):
        held = upgraded.cell(cell_id).tensors
        rows = zip(held["input_ids"].tolist(), held["position"] + 1, right, strict=True)
        return sum(ids[:length] == expected[:length] for ids, length, expected in rows)

    assert (matches(old), matches(new)) == (0, 40)
    assert "results that are wrong" in cdtrack("show", old).stderr


def test_a_k_that_was_measured_on_wrong_ids_is_not_kept_for_another_seed(stored, upgraded):
    stored.execute(
        """UPDATE cdtrack.budgets b SET input_id = c.input_id, checkpoint_id = c.checkpoint_id, layers = '{0}'
           FROM cdtrack.cell_status g JOIN cdtrack.cells c ON c.id = g.cell_id WHERE study = 'bare' AND b.id = c.budget_id"""
    )
    file = stored.root / "bare.toml"
    file.write_text(file.read_text().replace(", concepts = 4", "") + "seeds = [1]\n")
    upgraded.enqueue(file)
    pinned = "SELECT i.seed FROM cell_status g JOIN cells c ON c.id = cell_id JOIN budgets b ON b.id = budget_id JOIN inputs i ON i.id = b.input_id"
    assert list(upgraded.query(pinned + " WHERE study = 'bare'").seed) == [1]


def test_token_ids_that_the_upgrade_could_not_read_are_not_used_until_doctor_has(stored, cdtrack, doctor):
    def out_of_reach(*_):
        raise CdtrackError("The store is away.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Archive, "get", out_of_reach)
        assert cdtrack("db", "upgrade").stderr.count("have not been checked") == 1
    assert "Run `cdtrack doctor`" in cdtrack("work", "--drain", "--study", "bare-open", status=1).stderr
    assert "tokenizer as it was saved" in doctor()[0]


def test_a_pending_cell_does_not_run_on_wrong_ids(stored, upgraded, cdtrack):
    (cell,) = upgraded.view("cell_status", "bare-open").itertuples()
    assert (cell.state, cell.error.endswith("Enqueue the study again.")) == ("failed", True)
    assert upgraded.enqueue(stored.root / "bare-open.toml").added == 1
    cdtrack("work", "--drain", "--study", "bare-open")


@pytest.mark.parametrize(("device", "added"), [("cuda:0 (NVIDIA H100)", 1), ("cpu", 0)])
def test_only_low_precision_cells_from_a_gpu_are_computed_again(stored, cdtrack, device, added):
    stored.execute(f"UPDATE cdtrack.workers SET device = '{device}'")
    cdtrack("db", "upgrade")
    with package.connect() as db:
        cells = db.view("cell_results").dropna(subset="retracted")
        assert list(cells.study[cells.retracted.str.contains("low precision")]) == ["rounded"] * added
        assert [db.enqueue(stored.root / f"{name}.toml").added for name in ("rounded", "masked")] == [
            added,
            0,
        ]
        assert db.view("cell_results", "rounded").retracted.isna().tolist() == [True] * (1 - added)


def test_a_worker_that_runs_through_the_upgrade_can_neither_commit_nor_claim(stored, cdtrack):
    [(cell_id,)] = stored.execute("SELECT min(id) FROM cdtrack.cells WHERE state = 'pending'")
    stored.execute(
        f"""UPDATE cdtrack.cells SET state = 'running', attempt = 1, lease_ends_at = 'infinity' WHERE id = {cell_id};
            INSERT INTO cdtrack.attempts (cell_id, attempt, worker_id, group_size) VALUES ({cell_id}, 1, 1, 1)"""
    )
    cdtrack("db", "upgrade")
    with package.connect() as db:
        assert queue.renew(db.engine, 1, 60) == set()
        assert execute(db.engine, f"SELECT state, failures FROM cdtrack.cells WHERE id = {cell_id}") == [
            ("pending", 0)
        ]
        with pytest.raises(sa.exc.ProgrammingError, match="upgrade cdtrack on this machine"):
            queue.claim(db.engine, 1, 60, queue.Scope())
