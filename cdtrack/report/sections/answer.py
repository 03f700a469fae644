"""The study's own question, in plain sentences and one picture."""

from itertools import groupby

import altair as alt

from cdtrack.db.warnings import BESIDE_RESULTS
from cdtrack.domain import objectives
from cdtrack.report import charts
from cdtrack.report.charts import CEILING, KL_MEAN, RECOVERED
from cdtrack.report.parts import Figure, Note, Part, Section, Statement, View
from cdtrack.report.snapshot import Result, Row, StudyScope
from cdtrack.report.words import level

OBJECTIVES = "SELECT DISTINCT objective FROM cdtrack.cell_results WHERE {scope} ORDER BY objective"

TILES = """
    SELECT model, method, seed, layer, {objective} AS objective, checkpoint, checkpoint_rank, cell_id, penalty, soft_occupancy,
           compared_occupancy, kl_recovered, ceiling, kl_mean, verdict, onset, onset_rank, is_weak
    FROM cdtrack.best_masks({study}, {objective}, {max_occupancy})
    JOIN (
        SELECT series_id, layer, method, seed, verdict, checkpoint AS onset, checkpoint_rank AS onset_rank, weak_site AS is_weak
        FROM cdtrack.onset({study}, {objective}, {min_recovered}, {max_occupancy})
    ) AS onsets USING (series_id, layer, method, seed)
    WHERE {condition}
    ORDER BY model, method = ANY({pooled}) DESC, method = 'svd' DESC, method, seed, layer, checkpoint_rank
"""

WARNINGS = """
    SELECT DISTINCT model, message FROM cdtrack.study_warnings
    WHERE {scope} AND kind = ANY({kinds})
    ORDER BY model, message
"""


def build(scope: StudyScope) -> list[Part]:
    begun, chosen = scope.query(OBJECTIVES), scope.thresholds
    known = [objective for name, objective in objectives.BY_NAME.items() if name in begun.values("objective")]
    if not known:
        return [Note(SECTION.needs, begun)]
    objective = min(known, key=lambda objective: objective.rank)
    tiles, doubts = (
        scope.query(TILES, objective=objective.name, pooled=scope.pooled(), **vars(chosen)),
        scope.query(WARNINGS, kinds=list(BESIDE_RESULTS)),
    )
    seeds = ["seed"] * (len(tiles.distinct("seed")) > 1)
    statements = []
    for (model, method, seed), rows in groupby(
        tiles.rows, lambda row: (row["model"], row["method"], row["seed"])
    ):
        subject = [model, scope.condition.label, f"concepts by {method}", *[f"seed {seed}"] * len(seeds)]
        picked = {"method": method} | dict.fromkeys(seeds, seed)
        statements.append(
            Statement(" · ".join(subject), sentences(list(rows)), tiles, model=model, picked=picked)
        )
    meaning = (
        (
            f"A concept is a direction in a layer's activation. A layer's concepts are enough when at most {level(chosen.max_occupancy)} of "
            f"them, put in place of the activation, keep at least {level(chosen.min_recovered)} of what the layer does for {objective.measured_on}. "
            f"They were picked by the objective {objective.name}."
        )
        + " Transfer must keep that share of what the concepts of untrained weights leave, so a tile needs more to count."
        * (objective.name == "transfer")
    )
    return [
        *statements,
        Note(meaning, tiles),
        *(Note(f"{row['model']}: {row['message']}", doubts, True, model=row["model"]) for row in doubts.rows),
        Figure(
            "What the concepts keep, through training", tiles, [_tiles(tiles)], ["model", "method", *seeds]
        ),
    ]


def sentences(tiles: list[Row]) -> str:
    """Of one model, method and seed."""
    sites = list({row["layer"]: row for row in tiles}.values())
    is_timed = len(tiles) > len(sites)

    def layers(rows: list[Row]) -> str:
        *others, last = (str(row["layer"]) for row in rows)
        return f"layers {', '.join(others)} and {last}" if others else f"layer {last}"

    enough = sorted((row for row in sites if row["verdict"] == "onset"), key=lambda row: row["onset_rank"])
    clauses = [
        f"at {layers(list(rows))}" + f" from {onset if rank else 'the first checkpoint'} on" * is_timed
        for (rank, onset), rows in groupby(enough, lambda row: (row["onset_rank"], row["onset"]))
    ]
    parts = [f"The concepts are enough {'; '.join(clauses)}."] * bool(clauses)
    if weak := [row for row in sites if row["verdict"] == "onset" and row["is_weak"]]:
        parts.append(f"At {layers(weak)} that says little, since the activation then hardly matters.")
    at_last = " at the last checkpoint" * is_timed
    for verdict, text in {
        "never": f"no mask is both small and good enough{at_last}; other penalties may find one",
        "dictionary_limited": f"all concepts together are not enough{at_last}; try more of them, or another method",
        "no_effect": f"the activation has no effect to keep{at_last}",
        "unsure": "it is unsure: the test examples are too few to tell"
        + ", or transfer has no control from untrained weights that it clearly beats"
        * (tiles[0].get("objective") == "transfer"),
        "incomplete": "the cells that decide it are not all done, or are retracted",
    }.items():
        if rows := [row for row in sites if row["verdict"] == verdict]:
            parts.append(f"At {layers(rows)}, {text}.")
    return " ".join(parts)


def _tiles(tiles: Result) -> View:
    count = tiles.most("checkpoint", per="model")
    width = min(charts.WIDTH - 60, 150 * max(2, count))
    tile = alt.Chart().encode(
        x=charts.checkpoints(tiles, width=width),
        y=alt.Y("layer:O", title="Layer", sort="descending", axis=alt.Axis(ticks=False, domain=False)),
        tooltip=charts.tips(
            "checkpoint", "layer", RECOVERED, charts.occupancy(tiles), CEILING, KL_MEAN, "penalty", "cell_id"
        ),
    )
    scale = alt.Scale(domain=[0, 1], range=["#f3f8fc", "#4aa3d6"], interpolate="rgb", clamp=True)
    layers = [
        tile.mark_rect(stroke="white", strokeWidth=2).encode(
            color=alt.Color("kl_recovered:Q", scale=scale, legend=None)
        ),
        tile.transform_filter(
            "isValid(datum.onset_rank) && datum.checkpoint_rank >= datum.onset_rank"
        ).mark_rect(filled=False, stroke=charts.INK, strokeWidth=1.3, aria=False),
    ]
    if width / count > 48:
        known = tile.transform_filter("isValid(datum.kl_recovered)")
        layers.append(
            known.mark_text(fontSize=11, color=charts.INK).encode(
                text=alt.Text("kl_recovered:Q", format=".0%")
            )
        )
    step = 30 if tiles.most("layer", per="model") <= 8 else 15
    return View(
        alt.layer(*layers, data=charts.ROWS).properties(width=width, height=alt.Step(step)),
        "A tile is the share of the layer's effect that a mask keeps on held-out examples. Of all penalties' masks that are small enough, it is the best on calibration. Tiles are outlined from "
        "where the concepts are enough. A grey tile has no such mask or no effect, or is not done or retracted.",
    )


SECTION = Section(
    "Answer",
    "When are a layer's concepts enough?",
    "This is about all that the model predicts, and no single behaviour.",
    build,
    per_penalty=False,
)
