"""From a study file to the report, on a model whose behaviour was put in by hand."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import cdtrack as package
from cdtrack.db import connection, query
from cdtrack.report import page
from tests.support import planted, tiny

pytestmark = pytest.mark.xdist_group("demo")

NAME = "the <i>class"
ONSET = f"checkpoint-{planted.ONSET}"


@pytest.fixture(scope="module")
def db(server, cdtrack, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("planted"), server.create().render_as_string()
    planted.save_run(folder / "run")
    tasks = [
        {"name": name, "path": tiny.write_rows(folder / f"{shuffled}.jsonl", planted.rows(shuffled=shuffled))}
        for name, shuffled in ((NAME, False), ("with shuffled answers", True))
    ]
    models = [{"name": "built", "path": "run", "concepts": 8, "layers": [0, 1, 2]}]
    settings = {
        "objectives": ["task", "transfer"],
        "penalties": 0.01,
        "controls": 1,
        "mask": {"steps": 24, "batch_size": 32},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", url)
        patch.setattr("cdtrack_runner.engine.masks.objectives.transfer._STEPS", 2)
        cdtrack(
            "enqueue", tiny.write_study(folder, "planted", data=False, tasks=tasks, models=models, **settings)
        )
        cdtrack("work", "--drain", "--device", "cpu")
    with package.Database(connection.connect(url)) as opened:
        yield opened


def test_the_checkpoint_the_layer_and_the_direction_are_found(db):
    curve = db.view("task_curves", task=NAME).sort_values("step")
    assert list(curve.accuracy_low > 0.9) == [False, False, True, True]
    onsets = db.view("task_onset", task=NAME).set_index("layer")
    assert set(onsets.behaviour_checkpoint) == {ONSET}
    assert list(onsets.verdict) == list(onsets.transfer_verdict) == ["no_effect", "onset", "no_effect"]
    found = onsets.loc[planted.LAYER]
    assert (found.checkpoint, found.previous_checkpoint, found.transfer_checkpoint) == (
        ONSET,
        "checkpoint-20",
        ONSET,
    )
    assert [found.site_share, found.faithfulness, found.necessity] == pytest.approx([1, 1, 1], abs=0.1)

    concepts = db.view("concept_results", cell_id=int(found.cell_id), checkpoint="checkpoint-40")
    strongest = concepts.loc[concepts.effect.idxmax()]
    assert strongest.selected
    assert strongest.concept > 0
    assert abs(np.dot(db.cell(int(found.cell_id)).atoms[strongest.concept], planted.DIRECTION.numpy())) > 0.95
    assert concepts.effect.abs().nlargest(2).iloc[1] < strongest.effect / 10

    place = {"task": NAME, "layer": planted.LAYER}
    lineage = db.view(
        "effect_lineage", "planted", min_correlation=0.9, final_concept=strongest.concept, **place
    )
    assert lineage.set_index("step").link.to_dict() == {30: "broken", 40: "linked"}
    assert list(lineage.effect) == pytest.approx([strongest.effect] * 2, rel=1e-3)
    prompts = db.view("strongest_prompts", concept=strongest.concept, checkpoint=ONSET, **place)
    assert sorted(list(set(end.answer)) for _, end in prompts.groupby("extreme")) == [[" ba"], [" be"]]


def test_with_the_answers_shuffled_nothing_is_found(db):
    onsets = db.view("task_onset", task="with shuffled answers")
    assert len(onsets) == 3
    assert {*zip(onsets.behaviour_verdict, onsets.verdict, onsets.transfer_verdict, strict=True)} == {
        ("never", "no_behaviour", "no_behaviour")
    }
    assert (
        db.view("cell_results", task="with shuffled answers", layer=planted.LAYER, step=40)
        .faithfulness.isna()
        .all()
    )


def test_the_page_answers_four_questions_in_the_views_sentences_for_the_task_of_its_menu(db, read, tmp_path):
    page.write(db.engine, "planted", tmp_path / "report.html")
    reader = read(tmp_path / "report.html")
    shown, findings = reader.page, db.view("findings")
    labels = ["Suite", "When", "Where", "What", "How sure"]
    assert shown.locator("nav a:visible").all_inner_texts() == labels
    assert all(map(str.startswith, shown.locator("h2:visible").all_inner_texts(), labels))
    assert shown.locator("nav select:visible").count() == 1
    suite = reader.figure("Tasks by checkpoint")
    for task in ("with shuffled answers", NAME):
        tile = suite.locator(f'.mark-rect.role-mark > path[aria-label*="task: {task};"]').first
        tile.click(position={"x": 5, "y": 8})
        reader.settle()
        assert shown.locator("#task").input_value() == task
        assert {mark["task"] for mark in reader.marks(suite) if mark["is_marked"]} == {task}
        for section, questions in {"when": ["when"], "where": ["where"], "what": ["what", "order"]}.items():
            own = findings[(findings.task == task) & findings.question.isin(questions)].sentence
            opening = shown.locator(f"#{section} p:visible").first.text_content()
            assert opening == " ".join(own) if len(own) else opening.startswith("No ")
        curve = reader.marks(reader.figure("The behaviour through training"))
        assert [point["cell_id"] for point in curve] == list(
            db.view("behaviour_curves", task=task).sort_values("step").cell_id
        )
        assert shown.locator("#how-sure tbody tr:visible").first.locator("td").nth(1).text_content() == task
        settled = ~db.view("timeline", task=task).verdict.isin(["unsure", "incomplete"])
        assert reader.text("#how-sure .statement").startswith(
            f"The rows settle {settled.sum()} of built's {len(settled)} verdicts"
        )
    reader.check_every_chart()

    figure = reader.figure("The behaviour, and the layers that carry it")
    tiles = [mark for mark in reader.marks(figure) if mark.get("what") == "concepts"]
    outlined = {(tile["layer"], tile["checkpoint"]) for tile in tiles if tile["has_formed"]}
    assert outlined == {(1, ONSET), (1, "checkpoint-40")}
    assert outlined == {
        (tile["layer"], tile["checkpoint"]) for tile in tiles if (tile["share_of_peak"] or 0) >= 0.5
    }
    again = query.run(db.engine, figure.locator(".sql code").text_content())
    gains = {row[again.columns.index("cell_id")]: row[again.columns.index("gain")] for row in again.rows}
    assert [tile["gain"] for tile in tiles] == pytest.approx(
        [gains[tile["cell_id"]] for tile in tiles], rel=1e-4
    )
    faithfulness = shown.locator("#what .table tbody tr:visible").first.get_by_text("% to ").inner_text()
    assert f" {faithfulness} of its effect" in shown.locator("#what .statement:visible").text_content()

    first = shown.locator(".prompts").first
    assert first.locator(".kept").count() == 1
    assert sorted(
        set(end.locator("mark").all_text_contents()).pop() for end in first.locator("ul").all()
    ) == [" ba", " be"]

    shown.set_viewport_size({"width": 400, "height": 800})
    shown.wait_for_function("document.querySelector('#when svg').getAttribute('width') < 400")
    reader.settle()
    assert reader.cut_off() == reader.overprinted() == reader.complaints == []


def test_a_figure_for_a_paper_has_real_steps_and_no_title(db, cdtrack, tmp_path, monkeypatch):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", db.engine.url.render_as_string())
    said = cdtrack(
        "figure", "planted", "when", f"task={NAME}", "scale=logarithmic", "-o", tmp_path / "when.svg"
    )
    assert said.stdout.startswith("The behaviour through training. ")
    texts = set(ElementTree.parse(tmp_path / "when.svg").getroot().itertext())
    assert texts == {
        "built",
        "Training step",
        "10",
        "20",
        "30",
        "Accuracy",
        *(f"{n}%" for n in range(0, 101, 20)),
    }
    db.save_figure("planted", "behaviour", tmp_path / "what.pdf", task=NAME, where="MLP", measure="accuracy")
    assert (tmp_path / "what.pdf").read_bytes().startswith(b"%PDF")
    for arguments, status, message in (
        (["-o", tmp_path / "when.jpg"], 1, "ends in .svg"),
        (["scale", "-o", tmp_path / "when.svg"], 2, "MENU=VALUE"),
        (["scale=log", "-o", tmp_path / "when.svg"], 1, "'logarithmic'"),
    ):
        assert message in cdtrack("figure", "planted", "when", *arguments, status=status).stderr


def test_the_queries_of_the_page_on_tasks_answer(db):
    statements = re.findall(
        r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/tasks.md").read_text(), re.S
    )
    ours = {"'demo'": "'planted'", "'agreement'": f"'{NAME}'", "0.001": "0.01"}
    assert [
        len(db.query(re.sub("|".join(ours), lambda found: ours[found[0]], one))) for one in statements
    ] == [5]
