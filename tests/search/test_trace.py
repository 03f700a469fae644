"""`cdtrack trace` and the search on the real queue, on runs whose mechanism is built by hand."""

import html
import re
import shutil
from pathlib import Path

import pytest
import tomlkit

import cdtrack as package
from cdtrack.db import connection, searches
from cdtrack.domain.errors import CdtrackError
from cdtrack.study import tracing
from tests.support import audit, dashboards, fits, hub, logins, mechanisms, tiny

BRIEF = "\n[mask]\nsteps = 12\nlearning_rate = 0.8\n"
CELLS = "SELECT identity FROM cells WHERE id IN (SELECT cell_id FROM study_cells) ORDER BY 1"


@pytest.fixture(scope="module")
def traced(server, cdtrack, tmp_path_factory):
    """Two runs, traced with fewer steps for each mask, which are written into the study's file."""
    folder, url = tmp_path_factory.mktemp("trace"), server.create().render_as_string()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", url)
        patch.chdir(folder)
        fits.shorten(patch)
        mechanisms.save_run(folder / "early", (10, 20, 40), mechanisms.direction_first)
        mechanisms.save_run(folder / "together", (10, 20, 40), mechanisms.both_at_once)
        tiny.write_rows(folder / "classes.jsonl", mechanisms.rows(160))
        command = "trace", "early", "together", "--task", "classes.jsonl", "--device", "cpu"
        foreseen = cdtrack(*command, "--dry-run").stdout
        with Path("classes-early.toml").open("a") as file:
            file.write(BRIEF)
        printed = cdtrack(*command).stdout
        with package.Database(connection.connect()) as db:
            yield db, " ".join(printed.split()), foreseen, folder, command


def test_a_direction_that_is_there_before_it_is_read_precedes_the_behaviour(traced):
    timeline = traced[0].view("timeline").set_index(["model", "what"]).sort_index()
    formed = timeline[timeline.verdict == "forms"]
    assert {
        key: (row.site, row.layer, row.step) for key, row in formed.drop("behaviour", level="what").iterrows()
    } == {
        **{
            (model, what): ("mlp", 1, 40)
            for model in ("early", "together")
            for what in ("component", "concepts", "transfer")
        },
        ("early", "transfer"): ("mlp", 1, 20),
    }
    assert formed.xs("transfer", level="what").precedes_behaviour.to_dict() == {
        "early": True,
        "together": False,
    }


def test_the_terminal_the_report_and_sql_have_the_same_findings(traced, cdtrack):
    db, printed, _, folder, _ = traced
    findings = db.view("findings")
    assert set(findings.question) == {"when", "where", "what", "order", "runs"}
    assert all(sentence in printed for sentence in findings.sentence)
    assert " ".join(cdtrack("findings", "classes-early").stdout.split()) in printed
    assert (
        "early learns classes at step 40 (95% interval: after step 20, by step 40)"
        in (folder / "classes-early.html").read_text()
    )


def test_the_dashboard_leads_from_a_circuit_to_a_concepts_prompts_and_back(traced):
    circuit = traced[0].view("circuits", model="early", step=40).cell_id[0]
    with dashboards.serving(traced[0].engine) as dashboard:

        def follow(page, label):
            return dashboard.get(html.unescape(re.search(f'href="([^"]*)">{label}</a>', page)[1]))

        component = follow(dashboard.get("cell", cell=circuit), "mlp 1")
        concept = follow(follow(component, r"\d+ of \d+ concepts"), r"\d+")
        first, *_, last = re.findall(r'<td class="passage">(.*?)</td><td', concept)
        assert first != last
        assert follow(concept, "mlp 1") == component
        assert "<h1>Circuit at checkpoint-40</h1>" in follow(concept, "circuit at checkpoint-40")
        # Both runs end in the same weights, so the cell belongs to either.
        assert re.search(r"study=classes-early&amp;task=classes&amp;model=(early|together)#what", concept)


def test_the_dry_run_gives_an_upper_bound_and_the_same_command_again_adds_nothing(traced, cdtrack):
    db, _, foreseen, _, command = traced
    cells = audit.rows(db.engine, CELLS)
    assert len(cells) <= int(foreseen.partition("at most ")[2].split()[0])
    assert " 0 added" in cdtrack(*command).stderr
    assert audit.rows(db.engine, CELLS) == cells


def test_an_edit_that_changes_every_result_needs_replace(traced, cdtrack):
    *_, folder, command = traced
    study = folder / "classes-early.toml"
    before = study.read_text()
    try:
        study.write_text(before.replace("steps = 12", "steps = 13"))
        assert "or pass --replace" in cdtrack(*command, "--dry-run", status=1).stderr
        assert "would be added" in cdtrack(*command, "--dry-run", "--replace").stdout
    finally:
        study.write_text(before)


def test_a_run_of_the_same_name_in_another_folder_does_not_take_over_the_study(
    traced, cdtrack, tmp_path, monkeypatch
):
    db, _, _, folder, command = traced
    cells = audit.rows(db.engine, CELLS)
    shutil.copytree(folder, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("*.toml"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("CDTRACK_DATABASE_URL", db.engine.url.render_as_string())
    assert "exists, and has another run" in cdtrack(*command, status=1).stderr
    assert audit.rows(db.engine, CELLS) == cells


def test_controls_count_only_as_controls_and_can_be_verified(traced, cdtrack):
    db = traced[0]
    controls = db.view("transfer_controls", model="early")
    assert (sorted(controls.untrained_seed), controls.is_done.all()) == ([0, 1, 2], True)
    assert controls.faithfulness.nunique() == 3
    for view in ("cell_results", "planned_results", "concept_results"):
        assert not db.view(view).cell_id.isin(controls.cell_id).any()
    assert "agrees with the plain hook" in cdtrack("verify", controls.cell_id[0], "--device", "cpu").stdout


def test_findings_of_an_unknown_study_are_refused_by_name(database, cdtrack):
    assert "There is no study called 'nothing'" in cdtrack("findings", "nothing", status=1).stderr


def test_an_archive_of_a_search_has_its_findings(traced, cdtrack, database, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", traced[0].engine.url.render_as_string())
        cdtrack("export", "study", "classes-early", "--format", "archive", "-o", tmp_path / "study.zip")
    cdtrack("import", tmp_path / "study.zip")
    query = "SELECT * FROM findings"
    assert audit.rows(database, query) == audit.rows(traced[0].engine, query)


def test_workers_with_a_workers_rights_find_a_handover_while_checkpoints_are_deleted(
    database, cdtrack, tmp_path, monkeypatch
):
    run = mechanisms.save_run(tmp_path / "run", range(10, 190, 10), mechanisms.handover(60, 140))
    task = {"name": "classes", "path": tiny.write_rows(tmp_path / "classes.jsonl", mechanisms.rows(96))}
    keys = {
        "data": False,
        "tasks": [task],
        "models": [{"name": "m", "path": "run"}],
        "stages": ["behaviour", "circuit"],
    }
    study = tiny.write_study(tmp_path, mask={"steps": 6, "learning_rate": 1.5}, **keys)
    assert "More will follow" in cdtrack("enqueue", study).stdout
    assert "at the stage behaviour" in cdtrack("status").stdout
    worker, reader = (logins.create(database.url, name) for name in ("searcher", "onlooker"))
    cdtrack("db", "grant", worker.username, "worker")
    cdtrack("db", "grant", reader.username, "reader")

    def work(*options):
        with monkeypatch.context() as patch:
            patch.setenv("CDTRACK_DATABASE_URL", logins.text(worker))
            cdtrack("work", "--device", "cpu", *options)

    work("--max-cells", "14", "--drain")
    assert {row[0] for row in audit.rows(database, "SELECT verdict FROM timeline")} == {"incomplete"}
    with monkeypatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", logins.text(reader))
        call = "SELECT advance_search(1, 'm', now(), NULL, NULL, '[]', '[]', '[]', 1, '')"
        with pytest.raises(Exception, match="only a worker may"):
            audit.rows(connection.connect(), call)
    cdtrack("db", "gc", "--yes")
    work("--drain")
    timeline = "SELECT what, layer, head, verdict, step_low, step FROM timeline WHERE verdict NOT IN ('absent', 'unsure') ORDER BY 1, 2"
    found = [
        ("behaviour", None, None, "forms", 50, 60),
        ("component", 0, 0, "lost", 130, 140),
        ("component", 1, 1, "forms", 130, 140),
    ]
    assert [tuple(row) for row in audit.rows(database, timeline)] == found
    # The last circuit is head 1.1's, which does nothing before the handover.
    kept = dict(audit.rows(database, "SELECT step, last_faithfulness FROM circuit_overlaps"))
    assert kept[130] < 0.5 < kept[140]

    cells = audit.rows(database, CELLS)
    for step in range(10, 170, 10):
        shutil.rmtree(run / f"checkpoint-{step}")
    assert " 0 added" in cdtrack("enqueue", study).stdout
    assert (audit.rows(database, CELLS), audit.rows(database, "TABLE missed_checkpoints")) == (cells, [])


def test_a_search_is_due_once_its_awaited_cells_have_ended_though_some_have_failed(
    database, cdtrack, tmp_path
):
    task = {"name": "t", "path": tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts())}
    tiny.save_run(tmp_path / "run")
    cdtrack(
        "enqueue", tiny.write_study(tmp_path, data=False, tasks=[task], models=[{"name": "m", "path": "run"}])
    )

    def is_due(*states):
        with database.begin() as changing:
            changing.exec_driver_sql("SET LOCAL session_replication_role = replica")
            for rank, state in enumerate(states):
                changing.exec_driver_sql(
                    f"""UPDATE cdtrack.cells SET state = '{state}', error = CASE WHEN '{state}' = 'failed' THEN 'It broke.' END WHERE id IN (
                        SELECT cell_id FROM cdtrack.cell_status WHERE kind = 'behaviour' AND checkpoint_rank = {rank})"""
                )
        return bool(searches.due(database, None))

    cases = [("done", "pending"), ("failed", "failed"), ("done", "failed"), ("done", "done")]
    assert [is_due(*states) for states in cases] == [False, False, True, True]


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in ("a/seed0", "b/seed0"):
        Path(run).mkdir(parents=True)
    return lambda *given: tomlkit.parse(tracing.study_file(*given).read_text()).unwrap()


@pytest.fixture
def served(tmp_path, monkeypatch):
    with hub.serving(monkeypatch, tmp_path / "cache") as serving:
        yield serving


def test_a_repository_whose_revisions_cannot_be_listed_is_traced_at_main(written, served, caplog):
    assert written(["lab/model"], ["ioi"], None)["models"] == [{"name": "model", "repo": "lab/model"}]
    assert "only `main` is traced" in caplog.text


def test_the_study_file_names_runs_apart_and_finds_the_columns_of_sentence_pairs(written, served):
    served.publish("lab/model", "a", "step0")
    Path("pairs.csv").write_text("Sentence_good,sentence_bad\nIt is.,It are.\n")
    assert written(["a/seed0", "b/seed0", "lab/model"], ["pairs.csv", "ioi"], None) == {
        "name": "pairs-a/seed0",
        "tasks": [
            {"name": "pairs", "path": "pairs.csv", "good": "sentence_good", "bad": "sentence_bad"},
            {"name": "ioi", "builtin": "ioi"},
        ],
        "models": [
            {"name": "a/seed0", "path": "a/seed0"},
            {"name": "b/seed0", "path": "b/seed0", "replicate_of": "a/seed0"},
            {"name": "lab/model", "repo": "lab/model", "checkpoints": "all", "replicate_of": "a/seed0"},
        ],
    }


@pytest.mark.parametrize(
    ("runs", "task", "message"),
    [
        (["a/seed1"], "ioi", "There is no folder a/seed1"),
        (["a/seed0", "./a/seed0/"], "ioi", "given twice"),
        (["a/seed0"], "iio", "There is no file iio"),
        (["b/seed0"], "ioi", r"mine\.toml is a study of other runs"),
    ],
)
def test_a_mistake_gets_a_message_and_no_file_is_overwritten(written, runs, task, message):
    before = written(["a/seed0"], ["ioi"], "mine")
    with pytest.raises(CdtrackError, match=message):
        written(runs, [task], "mine")
    assert written(["a/seed0"], ["ioi"], "mine") == before


def test_all_checkpoints_of_a_repository_are_its_step_revisions_and_its_controls_need_only_a_config(
    database, cdtrack, tmp_path, monkeypatch, brief_fits
):
    tiny.save_run(tmp_path / "run", [2, 10])
    with hub.serving(monkeypatch, tmp_path / "cache") as served:
        for step, revision in ((10, "main"), (10, "step10"), (2, "step2")):
            shutil.copytree(
                tmp_path / "run",
                tmp_path / f"run/checkpoint-{step}",
                ignore=lambda _, names: [n for n in names if "-" in n],
                dirs_exist_ok=True,
            )
            served.publish("lab/model", tmp_path / f"run/checkpoint-{step}", revision)
        model = {"name": "m", "repo": "lab/model", "checkpoints": "all", "layers": [1]}
        cdtrack("enqueue", tiny.write_study(tmp_path, models=[model], objectives=["transfer"], controls=2))
        cdtrack("work", "--drain", "--device", "cpu")
    listed = "SELECT checkpoint, state FROM cell_status ORDER BY checkpoint_rank, 1"
    assert [tuple(row) for row in audit.rows(database, listed)] == [
        (name, "done") for name in ("step2", "step10", "untrained 0", "untrained 1")
    ]
    assert len(audit.rows(database, "TABLE cell_results")) == 2
