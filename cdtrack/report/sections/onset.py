"""From which checkpoint on a site's concepts suffice."""

from collections import Counter

import altair as alt

from cdtrack.report import charts, overview
from cdtrack.report.charts import CEILING, KL_MEAN, OCCUPANCY, RECOVERED
from cdtrack.report.parts import Figure, Finding, Note, Part, Section, View
from cdtrack.report.snapshot import Result, Row, StudyScope
from cdtrack.report.words import UNDEFINED, count, level, number, percent

ONSETS = """
    WITH settings AS (
        SELECT DISTINCT objective, max_occupancy
        FROM cdtrack.cell_results, unnest({occupancies}::float8[]) AS max_occupancy
        WHERE {scope}
    ), checkpoints AS MATERIALIZED (
        SELECT objective, max_occupancy, series_id, layer, method, seed,
               array_agg(cell_id ORDER BY checkpoint_rank) AS each_cell,
               array_agg(compared_occupancy ORDER BY checkpoint_rank) AS each_occupancy,
               array_agg(kl_recovered ORDER BY checkpoint_rank) AS each_recovered,
               array_agg(ceiling ORDER BY checkpoint_rank) AS each_ceiling,
               array_agg(kl_mean ORDER BY checkpoint_rank) AS each_mean
        FROM settings, cdtrack.best_masks({study}, objective, max_occupancy)
        WHERE {condition}
        GROUP BY objective, max_occupancy, series_id, layer, method, seed
    ), onsets AS MATERIALIZED (
        -- Apart, or the planner may call the function again for each trajectory.
        SELECT objective, min_recovered, max_occupancy, o.*
        FROM settings, unnest({shares}::float8[]) AS min_recovered, cdtrack.onset({study}, objective, min_recovered, max_occupancy) AS o
        WHERE {condition}
    )
    SELECT onsets.*, each_cell, each_occupancy, each_recovered, each_ceiling, each_mean
    FROM onsets JOIN checkpoints USING (objective, max_occupancy, series_id, layer, method, seed)
    ORDER BY objective = 'transfer' DESC, objective = 'downstream' DESC, objective,
             min_recovered, max_occupancy, model, seed, layer DESC, method = 'svd' DESC, method
"""

VERDICTS = {
    "onset": ("Suffices", charts.BLUE),
    "never": ("Never", charts.ORANGE),
    "dictionary_limited": ("Dictionary-limited", charts.PINK),
    "no_effect": ("Site has no effect", charts.INK),
    "unsure": ("Unsure", charts.GREEN),
    "incomplete": ("Incomplete", charts.GREY),
}


def build(scope: StudyScope) -> list[Part]:
    chosen, labels = scope.thresholds, overview.checkpoint_labels(scope)
    onsets = scope.query(
        ONSETS,
        shares=sorted({0.25, 0.5, 0.75, 0.9, chosen.min_recovered}),
        occupancies=sorted({0.5, 0.75, 1.0, chosen.max_occupancy}),
    )
    if not onsets.rows:
        return [Note(SECTION.needs, onsets)]
    lacks = {
        "A model with one checkpoint shows whether its concepts suffice, but not since when.": any(
            len(checkpoints) == 1 for checkpoints in labels.values()
        ),
        "With one penalty there is one mask at each checkpoint, so “never” may only mean that this mask keeps too "
        "many concepts or too few. Several penalties give a choice.": len(scope.penalties()) == 1,
    }
    pick = ["objective", "KL_recovered_at_least", "occupancy_at_most", "model"]
    shown = onsets.mapped(lambda row: _written(row, labels[row["model"]]))
    start = {pick[1]: level(chosen.min_recovered), pick[2]: level(chosen.max_occupancy)}
    axis = scope.query(overview.CHECKPOINTS)
    pooled = scope.pooled()
    timed = Result(
        onsets.sql, [row for row in onsets.rows if len(labels[row["model"]]) > 1 and row["method"] in pooled]
    )
    return [
        *_finding(
            timed.where(min_recovered=chosen.min_recovered, max_occupancy=chosen.max_occupancy), labels
        ),
        *(Note(text, axis) for text, applies in lacks.items() if applies),
        Figure(
            "Onset", shown, [_chart(axis)], pick + ["seed"] * (len(onsets.distinct("seed")) > 1), start=start
        ),
    ]


def _written(row: Row, labels: list[str]) -> Row:
    if row["verdict"] != "onset":
        answer = row["verdict"].replace("_", "-")
    else:
        answer = "from the first" if row["previous_checkpoint"] is None else f"by {row['checkpoint']}"
    return {
        "KL_recovered_at_least": level(row["min_recovered"]),
        "occupancy_at_most": level(row["max_occupancy"]),
        "line": f"Layer {row['layer']} · {row['method']}",
        "labels": labels,
        "soft_occupancy": row["compared_occupancy"],
        "onset_rank": row["checkpoint_rank"],
        "outcome": VERDICTS[row["verdict"]][0],
        "answer": answer,
        "kept_text": percent(row["kl_recovered"])
        if row["cell_id"]
        else "no mask" * (row["verdict"] != "incomplete"),
        "ceiling_text": percent(row["ceiling"]),
        "mean_text": number(row["kl_mean"]) + " (weak)" * bool(row["weak_site"])
        if row["kl_mean"] is not None
        else UNDEFINED,
    }


def _finding(onsets: Result, labels: dict[str, list[str]]) -> list[Finding]:
    if not onsets.rows:
        return []
    first = onsets.rows[0]
    rows = onsets.where(objective=first["objective"]).rows
    verdicts = Counter(row["verdict"] for row in rows)
    if verdicts["incomplete"] + verdicts["no_effect"] + verdicts["unsure"] == len(rows):
        return []
    sufficing = [row for row in rows if row["verdict"] == "onset"]
    early = sum(row["checkpoint_rank"] < len(labels[row["model"]]) - 1 for row in sufficing)
    claim = (
        f"{first['objective']} trajectories come to keep {level(first['min_recovered'])} of the site's effect with "
        f"at most {level(first['max_occupancy'])} of the concepts"
    ) + (f", {early} of them before the last checkpoint." if sufficing else ".")
    rest = [f"{verdicts[name]} {name.replace('_', '-')}" for name in list(VERDICTS)[1:] if verdicts[name]]
    weak = sum(bool(row["weak_site"]) for row in sufficing)
    basis = [f"Others: {', '.join(rest)}"] * bool(rest) + [f"{count(weak, 'onset')} at a weak site"] * bool(
        weak
    )
    return [
        Finding(f"{len(sufficing)} of {len(rows)}", claim, ". ".join(basis) or "Over all penalties", onsets)
    ]


def _chart(axis: Result) -> View:
    width = 540
    names, colours = zip(*VERDICTS.values(), strict=True)
    legend = alt.Legend(orient="top", title=None, symbolType="square", columnPadding=16)
    tooltip = charts.tips(
        "layer", "method", "verdict", "previous_checkpoint", "penalty", OCCUPANCY, RECOVERED,
        *charts.interval(RECOVERED), CEILING, KL_MEAN, "cell_id",
    )  # fmt: skip
    own = {
        "cell": "cell_id",
        "occupancy": OCCUPANCY.column,
        "recovered": RECOVERED.column,
        "ceiling": CEILING.column,
        "mean": KL_MEAN.column,
    }
    tiles = (
        charts.every_checkpoint(alt.Chart())
        .transform_calculate(
            **{column: f"datum.each_{name}[datum.checkpoint_rank]" for name, column in own.items()}
        )
        .transform_calculate(
            strength="!isValid(datum.onset_rank) ? 0.4 : datum.checkpoint_rank >= datum.onset_rank ? 1 : 0.07"
        )
        .mark_rect(stroke="white", strokeWidth=1.5, strokeOpacity=1)
        .encode(
            x=charts.checkpoints(axis, width=width),
            y=_lines(labels=True),
            color=alt.Color("outcome:N", scale=alt.Scale(domain=names, range=colours), legend=legend),
            fillOpacity=alt.FillOpacity("strength:Q", scale=None),
            tooltip=charts.tips(
                "checkpoint", "layer", "method", OCCUPANCY, RECOVERED, CEILING, KL_MEAN, "cell_id"
            ),
        )
        .properties(width=width, height=alt.Step(20))
    )
    columns = [
        alt.Chart(
            title=alt.Title(title, fontSize=11.5, fontWeight="normal", color=charts.GREY, frame="group")
        )
        .mark_text(align="left", fontSize=12, color=charts.INK, x=0, limit=room)
        .encode(y=_lines(labels=False), text=alt.Text(f"{column}:N"), tooltip=tooltip)
        .properties(width=room, height=alt.Step(20))
        for column, title, room in (
            ("answer", "Verdict", 130),
            ("kept_text", "KL recovered", 78),
            ("ceiling_text", "Ceiling", 56),
            ("mean_text", "KL of the mean", 100),
        )
    ]
    return View(
        alt.hconcat(tiles, *columns, data=charts.ROWS, spacing=12),
        "The onset lies between the last pale checkpoint and the first dark one. All penalties take part: at each checkpoint the mask is chosen "
        "on the calibration split and judged on test. The figures on the right are those at the onset, or without one at the last "
        "checkpoint. The ceiling is KL recovered with all gates open; where it misses the threshold, the verdict is "
        "dictionary-limited. “No mask” means that none is within the occupancy. A weak site's KL of the mean is too small for a share of it to mean anything.",
    )


def _lines(*, labels: bool) -> alt.Y:
    axis = alt.Axis(title=None, ticks=False, domain=False, labelPadding=8) if labels else None
    return alt.Y("line:N", sort=None, axis=axis, scale=alt.Scale(type="band", padding=0))


SECTION = Section(
    "Onset",
    "From when do the concepts suffice?",
    "A row turns dark at the first checkpoint from which some mask within the occupancy always keeps enough of the "
    "site's effect; for transfer, that is when early concepts first suffice for the final model. An untrained model "
    "can pass the other objectives just because its site does little, so read each onset with its KL of the mean.",
    build,
    per_penalty=False,
    is_folded=True,
)
