"""What the page says, without a browser."""

import base64
import gzip
import html
import json
import re
from pathlib import Path

import altair as alt
import pandas as pd
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from cdtrack.db import query, views
from cdtrack.db.statement import execute
from cdtrack.domain import catalogue
from cdtrack.report import charts, page, words
from cdtrack.report.charts import Log, Share
from cdtrack.report.parts import Finding, Section
from cdtrack.report.sections import SECTIONS, answer, onset, suite
from cdtrack.report.snapshot import Result, snapshot
from cdtrack.study.enqueue import enqueue
from tests.support import synthetic, tiny
from tests.support.synthetic import Model, Study

SMALL = Study("small", (Model("lm", steps=(0, 10, 200), layers=(0, 3)),), methods=("svd", "nmf"))
SEARCHING = (
    "INSERT INTO cdtrack.searches (study_id, model, stage) SELECT id, 'lm', 'circuit' FROM cdtrack.studies"
)


def findings(engine, study, penalty):
    with snapshot(engine, study) as whole:
        (scope,) = (scope for scope in whole.penalties() if scope.penalty == penalty)
        parts = [
            (section.name, part)
            for section in SECTIONS
            for part in section.build(scope if section.per_penalty else whole)
        ]
    return {name: part for name, part in parts if isinstance(part, Finding)}


def contents(text):
    return text[: text.index("<footer>")]


def test_mistakes_get_a_message_and_spare_an_older_report(database, cdtrack, tmp_path):
    output = tmp_path / "report.html"
    output.write_text("older")
    assert "cdtrack enqueue" in cdtrack("report", "small", "-o", output, status=1).stderr
    synthetic.load(database, SMALL)
    message = cdtrack("report", "smal", "-o", output, status=1).stderr
    assert "no study called 'smal'. Did you mean 'small'?" in message
    assert "does not exist" in cdtrack("report", "small", "-o", tmp_path / "no" / "r.html", status=1).stderr
    assert output.read_text() == "older"


def test_findings_match_an_independent_computation_at_each_penalty(database, only):
    only("occupancy", "controls", "trajectories", "methods", "transfer", "uncertainty", "paper")
    models = (Model("a"), Model("b", kind="masked"))
    synthetic.load(
        database, Study("mine", models, penalties=(1e-5, 0.001), pending=0.05, zero_kl=0.05), checked=False
    )
    synthetic.load(database, Study("other", models, methods=("svd",), generation=1), checked=False)
    everything = pd.read_sql("SELECT * FROM cdtrack.cell_results WHERE study = 'mine'", database)
    assert set(everything.penalty) == {1e-5, 0.001}
    for penalty, cells in everything.groupby("penalty"):
        found = findings(database, "mine", penalty)
        downstream = cells[cells.objective == "downstream"]
        weak = (downstream.kl_mean < downstream.entropy / 100).mean()
        clear = downstream.shuffle_gap_low > downstream.kl_mean / 1000
        assert (cells.kl_mean == 0).any()
        cells = cells[cells.kl_mean > 0]
        downstream = cells[cells.objective == "downstream"]
        assert found["occupancy"].figure == f"{downstream.soft_occupancy.median():.1%}"
        assert f"{len(downstream)} cells" in found["occupancy"].basis
        assert found["controls"].figure == f"{downstream.kl_recovered.median():.1%}"
        assert f"in {weak:.1%} of" in found["controls"].claim
        assert found["uncertainty"].figure == words.percent(clear.mean())

        lines = downstream.pivot(index=["model", "layer", "method"], columns="checkpoint_rank", values="kl")
        ranks = lines.dropna().rank(axis=1)
        trend = ranks.corrwith(ranks.columns.to_series(), axis=1).groupby("model").median()
        assert found["trajectories"].figure == f"{(trend > 0).sum()} of 2 models"
        assert f"from {trend.min():.2f} to {trend.max():.2f}" in found["trajectories"].claim

        pairs = cells.merge(cells, on=["model", "checkpoint", "layer", "objective"]).query(
            "method_x != method_y"
        )
        wins = pairs.eval(
            "soft_occupancy_x <= soft_occupancy_y and kl_x <= kl_y"
            " and (soft_occupancy_x < soft_occupancy_y or kl_x < kl_y)"
        )
        rates = wins.groupby(pairs.method_x).mean()
        assert found["methods"].figure == f"{rates.max():.1%}"
        assert f"{rates.idxmax()} dominates" in found["methods"].claim

        moved = cells[cells.objective == "transfer"]
        ends = moved.pivot(index=["model", "method", "layer"], columns="checkpoint_rank", values="kl")
        ends = ends.dropna().groupby(["model", "method"]).median()
        assert found["transfer"].figure == f"{(ends[3] < ends[0]).sum()} of {len(ends)}"
        assert {row["penalty"] for row in found["paper"].source.rows} == {penalty}


def test_no_finding_is_claimed_without_the_cells_for_it(database):
    one = Study(
        "one",
        (Model("lm", steps=(7,), layers=(0,)),),
        methods=("svd",),
        objectives=("downstream", "transfer"),
    )
    synthetic.load(database, one)
    found = set(findings(database, "one", 0.001))
    assert "occupancy" in found
    assert not {"trajectories", "methods", "transfer", "onset", "lineage"} & found


def test_a_section_says_what_the_study_lacks(database, only):
    only("frontiers", "onset", "lineage")
    synthetic.load(database, Study("one", (Model("lm", steps=(7,), layers=(0,)),), methods=("svd",)))
    synthetic.load(
        database, Study("gaps", SMALL.models, ("svd",), ("downstream",), (1e-9, 1e-8), unmatched=0.4)
    )
    notes = {
        study: " ".join(re.findall(r'class="empty">(.*?)</p>', page.render(database, study)))
        for study in ("one", "gaps")
    }
    for lack in ("several penalties", "With one penalty", "not since when", "need two checkpoints"):
        assert (lack in notes["one"], lack in notes["gaps"]) == (True, False)
    missing = query.run(database, "SELECT count(*) FROM checkpoint_matchings WHERE NOT matched").rows[0][0]
    assert f"{missing} of 4 matchings" in notes["gaps"]
    assert "lineage" not in findings(database, "gaps", 1e-9)


def test_the_command_writes_the_page_at_the_readers_thresholds(database, cdtrack, tmp_path):
    synthetic.load(database, SMALL)
    options = ("--min-recovered", 0.999, "--max-occupancy", 0.3, "--min-correlation", 0)
    assert cdtrack("report", "small", "-o", tmp_path / "r.html", *options).stdout == ""
    assert "48 of 48 cells done (100%)" in (tmp_path / "r.html").read_text()
    cards = re.findall(r"<b>(.*?)</b>\s*<span>(.*?)</span>", contents((tmp_path / "r.html").read_text()))
    (onset,), (lineage,) = (
        [card for card in cards if word in card[1]] for word in ("come to keep", "trace back")
    )
    assert (onset[0], "99.9%" in onset[1], "at most 30%" in onset[1]) == ("0 of 4", True, True)
    verdicts = query.run(database, "SELECT avg((verdict = 'from_first')::int) FROM births('small', 0)").rows
    assert lineage[0] == words.percent(verdicts[0][0])
    refused = cdtrack("report", "small", "-o", tmp_path / "r.html", "--min-recovered", 90, status=2)
    assert "90 is not from 0 to 1" in refused.stderr


def test_every_query_reads_views_only_and_runs_as_the_page_shows_it(database):
    name = "it's 100% {odd} \\ :x <b>"
    synthetic.load(
        database,
        Study(
            name, (Model("a", layers=(0, 1)),), ("svd", "nmf"), penalties=(1e-7, 1), seeds=(0, 1), failed=0.01
        ),
    )
    text = contents(page.render(database, name))
    sections = text.split("<section")
    assert len(sections) == 1 + len(SECTIONS)
    for section in sections[1:]:
        statements = dict.fromkeys(re.findall(r"<code>(.*?)</code>", section, re.DOTALL))
        assert statements
        for statement in statements:
            assert query.run(database, html.unescape(statement)).rows, statement
    read = set(re.findall(r"(?:FROM|JOIN) cdtrack\.(\w+)", text))
    assert len(read) > 10
    assert read <= {*views.catalogue(database), "retractions"}


def test_the_onsets_are_computed_once_for_each_setting_however_many_trajectories_there_are(database):
    synthetic.load(database, SMALL)
    with snapshot(database, "small") as scope:
        scope.query("SELECT set_config('track_functions', 'all', true)")
        # The plan that a large study gets.
        scope.query(
            "SELECT set_config(name, 'off', true) FROM unnest(ARRAY['enable_hashjoin', 'enable_mergejoin']) AS name"
        )
        scope.query(onset.ONSETS, shares=[0.5, 0.9], occupancies=[1.0])
        calls = scope.query("SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = 'onset'")
    assert calls.rows == [{"calls": 2 * len(SMALL.objectives)}]


def test_the_quick_load_of_the_benchmarks_leaves_no_passage_without_its_excerpt(database):
    synthetic.load(database, SMALL, checked=False)
    tables = ("concept_passages", "strongest_passages", "concept_examples")
    [count] = {query.run(database, f"SELECT count(*) FROM {name}").rows[0][0] for name in tables}
    assert count > 0


def test_the_sql_of_a_penaltys_lineage_and_paper_gives_the_rows_shown(database):
    synthetic.load(database, Study("s", SMALL.models, ("svd",), ("downstream", "transfer"), (1e-5, 0.1)))
    with snapshot(database, "s") as whole:
        sections = [section for section in SECTIONS if section.name in ("lineage", "paper")]
        parts = [part for section in sections for part in section.build(whole.penalties()[1])]
    shown = {part.title: part.source for part in parts if not isinstance(part, Finding)}
    for title in ("Lineages", "Selection through training"):
        again = query.run(database, shown[title].sql)
        assert [row["selected"] for row in shown[title].rows] == [
            row[again.columns.index("selected")] for row in again.rows
        ]
    paper = query.run(database, shown["Directions of effect"].sql).rows
    assert {row[0] for row in paper} == {0.1}
    assert len(paper) == len(shown["Directions of effect"].rows) + len(
        shown["Levels, which do not compare"].rows
    )


def test_the_answer_says_of_each_layer_when_its_concepts_are_enough_or_why_not():
    verdicts = [
        ("onset", 2),
        ("onset", 0),
        ("onset", 2),
        ("never", None),
        ("dictionary_limited", None),
        ("incomplete", None),
    ]
    sites = [
        {
            "layer": layer,
            "verdict": verdict,
            "onset_rank": rank,
            "onset": f"step{rank}",
            "is_weak": layer == 1,
        }
        for layer, (verdict, rank) in enumerate(verdicts)
    ]
    assert answer.sentences(sites * 3).split(". ") == [
        "The concepts are enough at layer 1 from the first checkpoint on; at layers 0 and 2 from step2 on",
        "At layer 1 that says little, since the activation then hardly matters",
        "At layer 3, no mask is both small and good enough at the last checkpoint; other penalties may find one",
        "At layer 4, all concepts together are not enough at the last checkpoint; try more of them, or another method",
        "At layer 5, the cells that decide it are not all done, or are retracted.",
    ]
    assert answer.sentences(sites[1:2]).startswith("The concepts are enough at layer 1. ")


def test_a_suite_calls_no_task_learned_before_training_and_counts_the_unsure_ones():
    onsets = {
        "given": (0, "from_start"),
        "shaky": (10, "unsure"),
        "early": (10, "forms"),
        "late": (20, "forms"),
    }
    rows = [
        {"model": "lm", "task": task, "checkpoint": f"step{step}", "checkpoint_rank": step, "step": step,
         "accuracy": 0.9 if step >= first else 0.5, "is_onset": step == first, "verdict": verdict}
        for task, (first, verdict) in onsets.items()
        for step in (0, 10, 20)
    ]  # fmt: skip
    order, untrained, unsure = suite.sentences(Result("", rows), 0.75).splitlines()
    assert order.endswith("4 of 4 tasks. It learns shaky, early first, by step10, and late last, by step20.")
    assert untrained == "It passes given from step 0 on, before any training."
    assert unsure.startswith("For 1 of these 4 the verdict is unsure.")


def test_no_further_method_takes_a_known_ones_colour():
    def colours(*names):
        return charts.kind(Result("", [{"method": name} for name in names]), "method")["color"].to_dict()[
            "scale"
        ]["range"]

    assert not set(colours(*"abcdefghijkl")) & set(colours(*catalogue.METHODS))


def test_what_workers_commit_meanwhile_is_not_in_the_page(database, monkeypatch):
    synthetic.load(database, SMALL)
    statements = iter(["SELECT 1", "UPDATE cdtrack.results SET kl = kl * 2", "SELECT 1"])

    def interfere(scope):
        with database.begin() as other:
            other.execute(sa.text(next(statements)))
        return []

    monkeypatch.setattr(
        "cdtrack.report.sections.SECTIONS", (Section("Meanwhile", "", "", interfere), SECTIONS[1])
    )
    before, during, after = (contents(page.render(database, "small")) for _ in range(3))
    assert (during == before, after == before) == (True, False)


@pytest.mark.parametrize(
    ("models", "message"), [((), "has no cells"), (SMALL.models, "nothing to report yet")]
)
def test_a_study_without_results_has_a_page_that_says_so(database, models, message):
    synthetic.load(database, Study("bare", models, pending=1))
    text = contents(page.render(database, "bare"))
    assert message in text
    assert 'statement finding"' not in text
    assert "<figure" not in text


def test_heat_maps_keep_a_tile_for_every_planned_cell(database, only):
    only("heat-maps")
    synthetic.load(database, Study("half", SMALL.models, pending=0.5))
    text = contents(page.render(database, "half"))
    figures = map(json.loads, re.findall(r'application/json">(.*?)</script>', text))
    (packed,) = (figure for figure in figures if figure.get("title") == "Checkpoint × layer")
    tiles = pd.DataFrame(json.loads(gzip.decompress(base64.b64decode(packed["table"]))))
    done = query.run(database, "SELECT count(*) FROM cell_results").rows[0][0]
    assert (len(tiles), tiles.kl.count()) == (96, done)
    assert f"{done} of 96 cells done" in text
    assert "provisional" in text


def test_a_search_that_will_add_cells_is_not_called_done(database, only):
    only()
    synthetic.load(database, Study("s", SMALL.models, ("svd",), ("downstream",)))
    execute(database, SEARCHING)
    text = contents(page.render(database, "s"))
    assert ("6 of 6 cells done so far" in text, "provisional" in text, "(100%)" in text) == (
        True,
        True,
        False,
    )
    assert "will add more" in text


def test_a_search_that_has_just_begun_has_all_four_sections_and_names_the_unscored_checkpoints(
    database, tmp_path
):
    tiny.save_run(tmp_path / "run")
    tasks = [{"name": "t", "path": tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts())}]
    enqueue(
        database, tiny.write_study(tmp_path, data=False, tasks=tasks, models=[{"name": "lm", "path": "run"}])
    )
    text = contents(page.render(database, "tiny"))
    assert re.findall(r'<section id="(.*?)"', text) == ["when", "where", "what", "how-sure"]
    assert "The curve of lm lacks checkpoint-10, checkpoint-20 (pending)." in text


def test_a_search_that_only_failed_cells_hold_up_promises_no_more(database, only):
    only()
    synthetic.load(database, Study("s", SMALL.models, ("svd",), ("downstream",), failed=0.5))
    execute(database, SEARCHING)
    text = contents(page.render(database, "s"))
    assert ("waits for the failed cells" in text, "will add more" in text) == (True, False)


def test_no_chart_is_built_with_altairs_chained_setters_which_threads_share():
    sources = [
        path
        for part in ("report", "server")
        for path in (Path(page.__file__).parents[1] / part).rglob("*.py")
    ]
    setters = {
        name
        for channel in (alt.X, alt.Color, alt.Facet)
        for name, held in vars(channel).items()
        if type(held).__name__ == "_PropertySetter"
    }
    assert {"axis", "scale", "legend", "header"} <= setters
    # These two are also functions of other things.
    pattern = rf"(?<!step_charts)(?<!alt)\.({'|'.join(setters - {'format', 'title'})})\("
    assert [(path.name, found) for path in sources for found in re.findall(pattern, path.read_text())] == []


@given(st.lists(st.none() | st.floats(-10, 1e6), max_size=8))
def test_a_log_scale_says_so_whenever_it_moves_a_value(values):
    scale = Log.over(Result("", [{"kl": value} for value in values]), "kl")
    assert scale.floor > 0
    assert bool(scale.note) == any(value is not None and value < scale.floor for value in values)


@pytest.mark.parametrize(("least", "floor", "noted"), [(0.4, 0, False), (-0.3, -0.5, False), (-80, -1, True)])
def test_a_share_scale_makes_room_for_masks_that_do_harm(least, floor, noted):
    scale = Share.over(Result("", [{"share": least}, {"share": None}]), "share")
    assert (scale.floor, bool(scale.note)) == (floor, noted)


def test_explain_knows_the_words_of_the_menus(cdtrack):
    for word in ("seed", "run", "penalty", "method", "objective"):
        assert cdtrack("explain", word).stdout.startswith(word)


def test_numbers_never_round_to_all_or_nothing():
    assert [words.percent(x) for x in (0, 1e-5, 0.066, 0.99999, 1, None)] == [
        "0%", "<0.1%", "6.6%", ">99.9%", "100%", "–",
    ]  # fmt: skip
    assert [words.number(x) for x in (0, 3e-9, 0.02, -1.234, 5376)] == [
        "0",
        "3.00e-09",
        "0.0200",
        "-1.23",
        "5,376",
    ]
