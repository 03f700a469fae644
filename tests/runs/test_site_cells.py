"""Sites, positions and a sweep over K through the worker: stored apart, verified, exported and shown."""

import json

import numpy as np
import pytest
import torch

import cdtrack as package
from cdtrack.db import connection
from cdtrack.report import overview, sections, snapshot
from tests.support import fits, tiny

SWEEP = {"sites": ["mlp", "attention", "residual"], "positions": ["target", "all"], "concepts": [2, 4]}


@pytest.fixture(scope="module")
def sites_finished(server, cdtrack, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("sites"), server.create().render_as_string()
    tiny.save_run(folder / "run")
    tiny.save_run(folder / "bert", [10], "bert")
    task = {"name": "pairs", "path": tiny.write_rows(folder / "pairs.jsonl", tiny.prompts(48))}
    model, once = {"name": "m", "path": "run", "layers": [1]}, {"checkpoints": ["checkpoint-20"]}
    studies = {
        "sweep": {"models": [model | once | SWEEP], "objectives": "downstream"},
        "plain": {"models": [model | once | {"concepts": 4}], "objectives": "downstream"},
        "kept": {
            "models": [model | {"sites": "attention", "positions": "all"}],
            "objectives": ["task", "transfer"],
            "methods": "seminmf",
            "tasks": task | {"fit_on": "data"},
            "mask": {"keep_error": True},
        },
        "heads": {
            "models": [model | {"sites": ["head", "mlp"], "heads": ["2.1", "0.1", "2.3"]}],
            "objectives": ["downstream", "transfer"],
        },
        "masked": {
            "models": [model | {"path": "bert", "sites": "residual", "positions": "all"}],
            "objectives": "fixed_head",
            "effects": True,
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", url)
        fits.shorten(patch)
        said = {
            name: cdtrack("enqueue", tiny.write_study(folder, name, **keys)).stdout
            for name, keys in studies.items()
        }
        said["paused"] = cdtrack(
            "pause", "sweep", "--site", "attention", "--positions", "all", "--k", 2, "--dry-run"
        ).stdout
        said["work"] = cdtrack("work", "--drain", "--device", "cpu").stderr
    return url, said


@pytest.fixture
def db(sites_finished, monkeypatch):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", sites_finished[0])
    with package.Database(connection.connect()) as opened:
        yield opened


def cell_id(db, study, **filters):
    return int(db.view("cell_results", study, **filters).cell_id.iloc[0])


def test_each_choice_has_a_dictionary_and_a_result_of_its_own_and_the_default_is_shared(db, sites_finished):
    cells = db.view("cell_results", "sweep")
    assert (
        len(cells.groupby(["site", "positions", "k"]))
        == cells.dictionary_id.nunique()
        == cells.kl.nunique()
        == 12
    )
    assert cells.kl_mean.round(7).nunique() == 6
    assert cell_id(db, "plain") == cell_id(db, "sweep", site="mlp", positions="target", k=4)
    assert db.view("budget_diagnostics", "sweep").twonn_min.nunique() == 6
    said = sites_finished[1]
    assert "m has the sites mlp, attention, residual; positions target, all; K 2, 4." in said["sweep"]
    assert "1 cell would be paused" in said["paused"]


@pytest.mark.parametrize(
    ("study", "filters"),
    [
        ("sweep", {"site": "attention", "positions": "target"}),
        ("sweep", {"site": "residual", "positions": "all"}),
        ("kept", {"objective": "task"}),
        ("kept", {"objective": "transfer", "task": None, "step": 10}),
        ("masked", {}),
        ("heads", {"site": "head 3", "objective": "downstream"}),
        ("heads", {"site": "head 1", "objective": "transfer", "step": 10}),
    ],
)
def test_verify_agrees(db, cdtrack, study, filters):
    said = cdtrack("verify", cell_id(db, study, **filters), "--device", "cpu").stdout
    assert "agrees with the plain hook" in said
    assert ("kl_closed" in said) == (study == "kept")


def test_heads_are_sites_at_their_own_layers_with_a_k_that_their_width_bounds(db, cdtrack):
    cells = db.view("cell_results", "heads")
    assert set(zip(cells.site, cells.layer, strict=True)) == {
        ("head 1", 0),
        ("head 1", 2),
        ("head 3", 2),
        ("mlp", 1),
    }
    assert cells.k[cells.site != "mlp"].max() <= 8 < cells.k[cells.site == "mlp"].min()
    assert set(db.view("concept_links", "heads").site) == set(cells.site)
    assert "head 3" in cdtrack("concepts", "heads", "--site", "head 3").stdout


def test_a_concept_of_a_head_is_read_from_that_heads_slice_and_changed_there(db):
    cell = db.cell(cell_id(db, "heads", site="head 3", objective="downstream", step=20))
    model, ids, seen = tiny.model(seed=20), torch.tensor([[2, 9, 17, 30]]), []
    projection = model.gpt_neox.layers[2].attention.dense
    model.gpt_neox.layers[2].attention.register_forward_hook(
        lambda _, __, output: seen.append(output[0][0, -1])
    )
    with torch.no_grad():
        with projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1])):
            model(ids)
        with cell.ablate(model, 0, to="zero"):
            model(ids)
    entering, clean, ablated = seen
    own, atom = projection.weight.detach()[:, 24:] @ entering[24:], torch.tensor(cell.atoms[0])
    torch.testing.assert_close(clean - ablated, (own @ atom) * atom / (atom @ atom), atol=1e-4, rtol=1e-3)


def test_with_the_error_kept_all_gates_open_is_the_model_and_a_mask_is_judged_against_none(db):
    cells = db.view("cell_results", "kept")
    assert list(cells.kl_full < 1e-9) == list(cells.objective == "task")
    np.testing.assert_allclose(cells.kl_recovered, 1 - cells.kl / cells.kl_closed)
    assert (cells.l0 < cells.k).all()
    on_task = cells[cells.objective == "task"]
    np.testing.assert_allclose(on_task.logit_diff_full, on_task.logit_diff_clean, atol=1e-5)
    assert on_task.logit_diff_closed.notna().all()
    first = cells.iloc[0]
    read_off = db.query(
        "SELECT kl, kl_recovered FROM frontier_at('kept', %s) WHERE status = 'within_range'",
        [first.soft_occupancy],
    )
    assert first.kl_recovered == pytest.approx(read_off.kl_recovered[(read_off.kl - first.kl).abs().idxmin()])


def test_an_exported_cell_gives_its_kl_with_a_few_lines_of_hook(db):
    number = cell_id(db, "sweep", site="attention", positions="all")
    cell, model = db.cell(number), tiny.model(seed=20)
    held = {name: torch.tensor(value) for name, value in cell.tensors.items()}
    assert (cell.metadata["site_kind"], cell.metadata["positions"]) == ("attention", "all")
    rebuilt = (held["gates"] * held["codes"]) @ held["atoms"] + held["offset"]

    def log_probabilities():
        logits = model(input_ids=held["input_ids"], attention_mask=held["attention_mask"]).logits
        return logits[held["changed"]].detach().double().log_softmax(-1)

    log_p = log_probabilities()
    model.get_submodule(cell.metadata["site"]).register_forward_hook(
        lambda _, __, output: (output[0].index_put((held["changed"],), rebuilt), *output[1:])
    )
    kl = float((log_p.exp() * (log_p - log_probabilities())).sum(-1).mean())
    assert kl == pytest.approx(db.view("cell_results", cell_id=number).kl.item(), rel=1e-4)


def test_concepts_names_the_site_and_marks_a_word_of_each_passage(db, cdtrack):
    chosen = "--site", "residual", "--positions", "all", "--k", 4
    rows = json.loads(cdtrack("concepts", "sweep", *chosen, "--format", "json").stdout)
    assert {(row["site"], row["positions"], row["series_k"]) for row in rows} == {("residual", "all", 4)}
    assert {row["token"] for row in rows} <= set(tiny.WORDS)
    assert "residual, all positions" in cdtrack("concepts", "sweep", *chosen).stdout
    assert len(db.view("concept_links", "kept")) > 0


def test_only_a_sweeps_largest_k_is_called_too_small_and_everywhere(db, cdtrack, sites_finished):
    cells = db.view("cell_results", "sweep", k=4)
    low = cells[1 - cells.kl_full / cells.kl_mean < 0.5]
    assert len(low) > 0
    warned = db.view("study_warnings", "sweep", kind="k_too_small")
    assert sorted(warned.series_id) == sorted(low.series_id)
    advice = "Add 8, 16 to concepts."
    (alone,) = db.view("study_warnings", "plain", kind="k_too_small").message
    assert alone.endswith("Write concepts = [4, 8, 16].")
    with snapshot.snapshot(db.engine, "sweep") as whole:
        in_report = [warning for one in whole.conditions() for warning in overview.read(one).warnings]
    for said in (sites_finished[1]["work"], cdtrack("status").stdout, " ".join(in_report)):
        assert advice in " ".join(said.split())


def test_the_report_compares_sites_and_sizes_only_where_a_study_has_them(db):
    with snapshot.snapshot(db.engine, "plain") as whole:
        assert sections.leading(whole) == []
    with snapshot.snapshot(db.engine, "sweep") as whole:
        leading = sections.leading(whole)
        of_sites, (*warnings, of_sizes) = (section.build(whole) for section in leading)
    figures = [*of_sites, of_sizes]
    assert len(warnings) == len(db.view("study_warnings", "sweep", kind="k_too_small")) > 0
    assert [figure.pick for figure in figures] == [
        ["on", "model", "positions", "concepts"],
        ["on", "model", "site", "positions"],
    ]
    cells = db.view("cell_results", "sweep").set_index(["site", "positions", "k"])
    for figure in figures:
        assert all(view.chart.to_dict(validate=True) for view in figure.views)
        assert len(figure.source.rows) == len(cells)
        for row in figure.source.rows:
            cell = cells.loc[row["site"], row["positions"], row["K"]]
            assert (row["ceiling"], row["selected"]) == pytest.approx(
                (1 - cell.kl_full / cell.kl_mean, cell.hard_occupancy * row["K"])
            )


def test_a_site_that_the_model_lacks_is_refused_at_enqueue(database, cdtrack, tmp_path):
    tiny.save_run(tmp_path / "run", [10], "mamba")
    study = tiny.write_study(tmp_path, models=[{"name": "m", "path": "run"}])
    said = " ".join(cdtrack("enqueue", study, status=1).stderr.split())
    assert "cannot find the MLP's output in a mamba model" in said
    assert 'sites = "residual"' in said
    config = tmp_path / "run" / "checkpoint-10" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "gemma3n_text"}))
    assert "gemma3n_text model pass several streams" in " ".join(
        cdtrack("enqueue", study, status=1).stderr.split()
    )


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "albert"])
def test_a_saved_model_of_a_new_family_goes_from_enqueue_to_verify(database, cdtrack, tmp_path, family):
    tiny.save_run(tmp_path / "run", [10], family)
    model = {"name": "m", "path": "run", "layers": [1], "sites": "residual"}
    cdtrack("enqueue", tiny.write_study(tmp_path, models=[model], objectives="reconstruction"))
    cdtrack("work", "--drain", "--device", "cpu")
    cdtrack("verify", 1, "--device", "cpu")
