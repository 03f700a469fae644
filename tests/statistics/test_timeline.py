"""The timeline, on simulated rows whose true curves are known."""

import random
from dataclasses import replace
from statistics import NormalDist

import pandas as pd
import pytest

import cdtrack
from cdtrack.db import connection
from tests.support import simulated
from tests.support.simulated import Run, rising

FLAT, STEP_UP = [0.0] * 8, [0.0] * 4 + [2.0] * 4
LEARNS = Run(
    "learns", [0.5] * 4 + [0.99] * 4, [STEP_UP, FLAT], STEP_UP, STEP_UP, groups=400, effect_noise=0.3
)
RUNS = [
    LEARNS,
    replace(
        LEARNS,
        name="later",
        replicate_of="learns",
        accuracy=[0.5] * 6 + [0.99] * 2,
        effects=[[0] * 6 + [2] * 2],
    ),
    replace(LEARNS, name="grows", effects=[[0] * 4 + [0.6] * 2 + [2] * 2]),
    replace(LEARNS, name="always", accuracy=[0.95] * 8, effects=[[-2.0] * 8]),
    replace(
        LEARNS, name="forgets", accuracy=[0.5, 0.99, 0.99, *[0.5] * 5], effects=[[0, 2, 2, 0, 0, 0, 0, 0]]
    ),
    replace(LEARNS, name="dips", accuracy=[0.5, 0.5, 0.2, 0.5, *[0.99] * 4]),
    replace(LEARNS, name="slowly", accuracy=rising(8, 4.2, 1, 1, 0.5), groups=40),
    replace(LEARNS, name="weak", accuracy=[0.5] * 4 + [0.65] * 4),
    replace(LEARNS, name="few", accuracy=[0.5] * 4 + [0.96] * 4, groups=6),
    replace(LEARNS, name="early", transferred=[0.0] + [2.0] * 7),
    replace(LEARNS, name="readable", transferred=[1.9] * 4 + [2.0] * 4, control=1.9),
    replace(LEARNS, name="half-readable", transferred=[1.2] * 4 + [2.0] * 4, control=1.2),
    replace(LEARNS, name="uncontrolled", control=None),
    replace(LEARNS, name="embeddings", empty=3.6),
    Run("single", [0.99], [[2.0]], [2.0], [2.0]),
]


@pytest.fixture(scope="module")
def db(server):
    url = server.create()
    engine = connection.open_engine(url)
    simulated.load(engine, "s", RUNS)
    simulated.load(engine, "blind", [replace(LEARNS, blind_accuracy=0.9)])
    with cdtrack.Database(engine) as opened:
        yield opened
    server.drop(url)


@pytest.fixture(scope="module")
def thing(db):
    timeline = db.view("timeline", "s")

    def of(model, what="behaviour", head=0):
        rows = timeline[
            (timeline.model == model) & (timeline.what == what) & (timeline["head"].fillna(head) == head)
        ]
        [row] = rows.astype(object).where(rows.notna(), None).itertuples()
        return row

    return of


@pytest.fixture(scope="module")
def said(db):
    findings = db.view("findings", "s")
    return lambda model, question: " ".join(
        findings[(findings.model == model) & (findings.question == question)].sentence
    )


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (("learns",), ("forms", 500, 400, 500)),
        (("learns", "component"), ("forms", 500, 400, 500)),
        (("learns", "component", 1), ("absent", None, None, None)),
        (("learns", "concepts"), ("forms", 500, 400, 500)),
        (("learns", "transfer"), ("forms", 500, 400, 500)),
        (("always",), ("from_start", 100, None, 100)),
        (("always", "component"), ("from_start", 100, None, 100)),
        (("forgets",), ("lost", 400, 300, 400)),
        (("forgets", "component"), ("lost", 400, 300, 400)),
        (("weak",), ("absent", None, None, None)),
        (("weak", "concepts"), ("forms", 500, 400, 500)),
        (("few",), ("unsure", None, None, None)),
        (("single",), ("from_start", None, None, None)),
        (("half-readable", "transfer"), ("forms", 500, 400, 500)),
        (("readable", "transfer"), ("unsure", None, None, None)),
        (("uncontrolled", "transfer"), ("unsure", None, None, None)),
        (("embeddings", "component"), ("absent", None, None, None)),
        (("embeddings", "concepts"), ("absent", None, None, None)),
    ],
    ids=str,
)
def test_each_thing_gets_the_verdict_and_the_step_of_its_true_curve(thing, key, expected):
    row = thing(*key)
    assert (row.verdict, row.step, row.step_low, row.step_high) == expected


def test_each_points_resamples_lie_about_its_gain_whatever_its_sign(db):
    points = db.view("timeline_points", "s", min_accuracy=0.75, model=["learns", "always"])
    assert set(points.sign[points.what == "component"]) == {1, -1}
    assert list(points.resamples.map(lambda drawn: drawn.mean())) == pytest.approx(
        list(points.gain), abs=0.05
    )


def test_a_slow_rise_in_few_rows_has_an_interval_of_several_checkpoints(thing):
    row = thing("slowly")
    assert row.step_low < row.step <= row.step_high
    assert row.step_high - row.step_low >= 2 * simulated.STEP


def test_only_transfer_that_forms_while_the_behaviour_is_still_flat_precedes_it(thing):
    order = {
        model: thing(model, "transfer").precedes_behaviour
        for model in ("early", "learns", "readable", "single")
    }
    assert order == {"early": True, "learns": False, "readable": None, "single": None}
    assert thing("early", "concepts").precedes_behaviour is None


def test_findings_say_when_with_its_interval_and_what_would_settle_a_doubt(said, thing):
    assert said("learns", "when").startswith(
        "learns learns t at step 500 (95% interval: after step 400, by step 500), and ends right on"
    )
    assert "At step 300 it is clearly below chance" in said("dips", "when")
    assert "loses it at step 400" in said("forgets", "when")
    assert said("few", "when").endswith("More groups of rows would settle it.")
    assert said("embeddings", "where").startswith("The embeddings alone do it")
    assert (said("embeddings", "what"), said("weak", "where"), said("weak", "what")) == ("", "", "")
    assert said("early", "order").startswith("Concepts came first in layer 0's MLP, from step 200 on")
    assert "untrained weights do nearly as well" in said("readable", "order")
    assert (thing("always", "component").sign, thing("learns").dip) == (-1, None)


def test_what_was_not_looked_at_early_is_not_there_from_the_start(db):
    simulated.load(db.engine, "rotated", [LEARNS])
    with db.engine.begin() as connection:
        connection.exec_driver_sql(
            """DELETE FROM cdtrack.study_cells WHERE checkpoint_rank < 5 AND series_id IN (
                   SELECT series.id FROM cdtrack.series JOIN cdtrack.studies s ON s.id = study_id
                   WHERE name = 'rotated' AND kind <> 'behaviour')"""
        )
    timeline = db.view("timeline", "rotated")
    assert list(timeline.verdict) == ["forms", "unsure", "absent", "unsure", "unsure"]
    assert timeline.precedes_behaviour.isna().all()


def test_a_task_that_a_blind_guess_would_pass_gets_no_onset(db):
    [row] = db.view("timeline", "blind", what="behaviour").itertuples()
    assert (row.verdict, row.reason[:61]) == (
        "unsure",
        "An answer that ignores the prompt is right on 90% of the rows",
    )


def test_replicates_are_compared_and_their_heads_matched_by_role(db, said):
    runs = db.view("timeline_runs", "s", model="learns").set_index("what")
    columns = ["runs", "forms_in", "step_earliest", "step_median", "step_latest", "intervals_overlap"]
    assert list(runs.loc["behaviour", columns]) == [2, 2, 500, 600, 700, False]
    assert list(runs.loc["component", ["role", "forms_in"]]) == ["induction", 2]
    assert said("learns", "runs").startswith(
        "t forms in 2 of 2 runs, from step 500 to step 700. Their intervals do not all overlap"
    )


@pytest.mark.parametrize(("score", "ending"), [(0.9, "%, induction score 0.90)."), (0.45, "%).")])
def test_a_heads_attention_score_is_told_as_a_number_and_only_if_it_is_most_of_its_attention(
    db, score, ending
):
    # The connection's transaction is rolled back.
    with db.engine.connect() as changing:
        changing.exec_driver_sql(
            f"UPDATE cdtrack.circuit_components SET verdict = 'supports', induction_score = {score} WHERE head = 0"
        )
        sentences = changing.exec_driver_sql(
            "SELECT sentence FROM cdtrack.findings WHERE (study, model) = ('s', 'learns')"
        ).scalars()
        [largest] = (sentence for sentence in sentences if sentence.startswith("The largest effects"))
    assert largest.endswith(ending)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("direct_effect = 2, direct_resamples = effect_resamples", "later layers make up for"),
        (
            "effect_resamples = ARRAY(SELECT 10 * x FROM unnest(effect_resamples) x)",
            "the test rows show no clear",
        ),
    ],
)
def test_a_site_whose_total_effect_is_not_clear_is_not_passed_over_in_silence(db, said, change, reason):
    # The connection's transaction is rolled back.
    with db.engine.connect() as changing:
        changing.exec_driver_sql(
            f"UPDATE cdtrack.task_results SET logit_diff_ablated = logit_diff_clean, {change}"
        )
        [what] = changing.exec_driver_sql(
            "SELECT sentence FROM cdtrack.findings WHERE (study, model, question) = ('s', 'learns', 'what')"
        ).scalars()
    assert what.startswith(f"No concepts are named in layer 0's MLP: {reason}")
    assert said("learns", "what").startswith("In layer 0's MLP")


def test_a_head_that_forms_after_the_behaviour_is_explained(said):
    assert "head 0.0 at step 700 (600 to 700). An effect can go on growing" in said("grows", "where")
    assert "go on growing" not in said("learns", "where")


def test_task_onset_has_the_timelines_onsets_under_its_own_names(db):
    rows = db.view("task_onset", "s").set_index("model")
    verdicts = rows[["behaviour_verdict", "verdict", "transfer_verdict"]].apply(" ".join, axis=1)
    assert verdicts[["learns", "weak", "forgets", "few", "readable", "embeddings", "single"]].to_dict() == {
        "learns": "onset onset onset",
        "weak": "never no_behaviour no_behaviour",
        "forgets": "never no_behaviour no_behaviour",
        "few": "unsure unsure unsure",
        "readable": "onset onset unsure",
        "embeddings": "onset no_effect no_effect",
        "single": "onset onset onset",
    }
    assert list(rows.loc["early", ["behaviour_step", "step", "transfer_step", "previous_checkpoint"]]) == [
        500,
        500,
        200,
        "checkpoint-400",
    ]
    assert rows.site_verdict["learns"] == "supports"


def test_the_views_have_the_default_thresholds(db):
    defaults = vars(cdtrack.domain.thresholds.DEFAULTS)
    given = {
        name: defaults[name]
        for name in ("min_accuracy", "min_site_share", "min_faithfulness", "max_occupancy")
    }
    onsets = db.view("task_onset_at", "s", **given).drop(columns=list(given))
    pd.testing.assert_frame_equal(onsets, db.view("task_onset", "s"))
    lenient = db.view("timeline_at", "s", min_accuracy=0.6).query("model == 'weak' and what == 'behaviour'")
    assert lenient.verdict.item() == "forms"


@pytest.mark.parametrize("claims", [1, 10, 1000])
def test_critical_z_is_the_normal_quantile(db, claims):
    assert db.query(f"SELECT critical_z({claims}) AS z").z.item() == pytest.approx(
        NormalDist().inv_cdf(1 - 0.025 / claims), abs=5e-4
    )


def test_runs_with_nothing_to_find_get_no_claim_and_intervals_hold_known_onsets(db):
    """`benchmarks.known_answers` measures these rates on ten times the runs."""
    rng = random.Random(0)
    runs = {f"onset {n}": simulated.onset_run(f"onset {n}", rng, heads=2) for n in range(20)}
    simulated.load(
        db.engine, "many", [*runs.values(), *(simulated.null_run(f"null {n}", heads=2) for n in range(20))]
    )
    timeline = db.view("timeline", "many")
    claims = timeline[timeline.verdict.isin(["forms", "from_start", "lost"])]
    assert claims[claims.model.str.startswith("null")].model.nunique() <= 2
    behaviours = claims[claims.model.isin(runs) & (claims.what == "behaviour")]
    truths = behaviours.model.map(lambda name: simulated.true_onset(runs[name].accuracy, 0.5))
    assert ((behaviours.step_low < truths) & (truths <= behaviours.step_high)).sum() >= 18
    assert not timeline.precedes_behaviour.any()
