"""Which concepts carry a task, and whether they came before it."""

from collections import Counter

from cdtrack.domain import axes
from cdtrack.report import findings, step_charts, task_charts
from cdtrack.report.charts import Measure
from cdtrack.report.findings import NAME
from cdtrack.report.parts import Column, Excerpts, Figure, Part, Section, Table
from cdtrack.report.snapshot import LabelledCondition, Row, StudyScope
from cdtrack.report.words import UNDEFINED, number

# Each site's last mask that is done. The site with the largest effect is first, so the pickers open there.
_LAST_MASKS = """last_masks AS (
        SELECT *, row_number() OVER (
                      ORDER BY task, model, method IN ('random', 'neurons'), seed, site = 'residual', abs(site_effect) DESC,
                               method = 'svd' DESC, method, abs(recovered) DESC, series_id, layer
                  ) AS site_rank
        FROM (
            SELECT DISTINCT ON (series_id, layer, method, seed)
                   m.*, split_part(site, ' ', 1) AS site, nullif(split_part(site, ' ', 2), '')::integer AS head, positions, condition_id
            FROM cdtrack.timeline_masks({study}) m JOIN cdtrack.series_axes USING (series_id)
            WHERE recovered IS NOT NULL
            ORDER BY series_id, layer, method, seed, checkpoint_rank DESC, is_transfer
        ) AS masks
    )"""
_SITE = f"{NAME} || CASE WHEN positions = 'all' THEN ' at all positions' ELSE '' END"

SITES = f"""
    WITH {_LAST_MASKS}
    SELECT task, model, {_SITE} AS name, series_id, layer, method, seed, checkpoint, cell_id, r.*
    FROM last_masks, LATERAL (
        SELECT round(hard_occupancy * k)::integer AS selected, round((soft_occupancy * k)::numeric, 1) AS gates, k, cdtrack.percent(site_share) AS site_share,
               cdtrack.percent(faithfulness) || coalesce(
                   ' (' || cdtrack.percent(faithfulness_low) || ' to ' || cdtrack.percent(faithfulness_high) || ')', '') AS faithfulness,
               cdtrack.percent(faithfulness_by_variance) AS by_variance, cdtrack.percent(faithfulness_random) AS at_random,
               cdtrack.percent(necessity) AS necessity
        FROM cdtrack.cell_results WHERE {{scope}} AND cell_id = last_masks.cell_id LIMIT 1
    ) AS r
    ORDER BY site_rank
"""

POINTS = f"""
    WITH {_LAST_MASKS}, judged AS MATERIALIZED (
        SELECT what, series_id, layer, method, seed, verdict, rise, checkpoint AS onset, checkpoint_low AS onset_low,
               checkpoint_high AS onset_high, checkpoint_rank AS onset_rank
        FROM cdtrack.timeline_at({{study}}, {{min_accuracy}}) WHERE what IN ('concepts', 'transfer')
    ), curve AS MATERIALIZED (
        SELECT DISTINCT ON (task, model, checkpoint_rank) task, model, checkpoint_rank, accuracy, logit_diff
        FROM cdtrack.task_curves WHERE {{scope}}
        ORDER BY task, model, checkpoint_rank, accuracy IS NULL, series_id
    )
    SELECT task, model, condition_id, series_id, {_SITE} AS name, layer, method, seed, what, checkpoint, checkpoint_rank, step, cell_id,
           accuracy, logit_diff, gain, gain_low, gain_high, verdict, onset, onset_low, onset_high,
           CASE WHEN verdict IN ('forms', 'from_start', 'lost') THEN gain / rise END AS share_of_peak,
           verdict IN ('forms', 'from_start') AND checkpoint_rank >= coalesce(onset_rank, 0) AS has_formed
    FROM cdtrack.timeline_points({{study}}, {{min_accuracy}})
    JOIN judged USING (what, series_id, layer, method, seed)
    JOIN (SELECT series_id, layer, method, seed, positions, condition_id, site_rank FROM last_masks) AS sites USING (series_id, layer, method, seed)
    LEFT JOIN curve USING (task, model, checkpoint_rank)
    ORDER BY site_rank, what, checkpoint_rank
"""

CONCEPTS = f"""
    WITH {_LAST_MASKS}, largest AS MATERIALIZED (
        SELECT site_rank, task, model, condition_id, series_id, layer, method, seed, checkpoint, cell_id, c.*,
               (SELECT min(model_kind) FROM cdtrack.cell_results r WHERE {{scope}} AND r.cell_id = last_masks.cell_id) AS model_kind
        FROM last_masks, LATERAL (
            SELECT * FROM (
                SELECT DISTINCT concept, effect, effect_low, effect_high, gate FROM cdtrack.concept_results r
                WHERE r.cell_id = last_masks.cell_id AND effect IS NOT NULL
            ) AS measured
            ORDER BY abs(effect) DESC, concept
            LIMIT 4
        ) AS c
    ), prompts AS MATERIALIZED (
        SELECT series_id, layer, method, seed, checkpoint, concept,
               array_agg(ARRAY[right(prompt, 160), answer, foil, left(suffix, 80)] ORDER BY place) FILTER (WHERE extreme = 'highest') AS highest,
               array_agg(ARRAY[right(prompt, 160), answer, foil, left(suffix, 80)] ORDER BY place) FILTER (WHERE extreme = 'lowest') AS lowest,
               bool_and(code = 0) FILTER (WHERE extreme = 'lowest') AS is_sparse
        FROM cdtrack.strongest_prompts
        WHERE {{scope}} AND place < 3 AND checkpoint = ANY(ARRAY(SELECT DISTINCT checkpoint FROM last_masks))
        GROUP BY series_id, layer, method, seed, checkpoint, concept
    )
    SELECT * FROM largest LEFT JOIN prompts USING (series_id, layer, method, seed, checkpoint, concept)
    ORDER BY site_rank, abs(effect) DESC, concept
"""

LINEAGES = f"""
    WITH {_LAST_MASKS}, steps AS (
        SELECT *, first_value(effect) OVER (
                      PARTITION BY series_id, layer, method, seed, final_concept ORDER BY checkpoint_rank DESC
                  ) AS final_effect
        FROM cdtrack.effect_lineage({{study}}, {{min_correlation}})
        WHERE task IS NOT NULL
    ), ranked AS (
        SELECT *, dense_rank() OVER (PARTITION BY series_id, layer, method, seed ORDER BY abs(final_effect) DESC, final_concept) AS place
        FROM steps
        WHERE final_effect IS NOT NULL
    )
    SELECT task, model, condition_id, series_id, layer, method, seed, final_concept, checkpoint, checkpoint_rank, concept, correlation, link,
           effect, effect_low, effect_high, attribution
    FROM ranked JOIN (SELECT series_id, layer, method, seed, site_rank FROM last_masks) AS sites USING (series_id, layer, method, seed)
    WHERE place <= 4
    ORDER BY site_rank, place, checkpoint_rank
"""

GAIN = Measure("gain", "Score recovered (nats)")
_ROUTES = {"concepts": "In their own checkpoint", "transfer": "By transfer"}
_MOST_OPEN_ROWS = 12


def build(scope: StudyScope) -> list[Part]:
    chosen = vars(scope.thresholds)
    answers = findings.answers(
        scope,
        "what",
        "order",
        otherwise="No concepts are named. That takes a behaviour that the model has, and a site with a clear effect on it.",
    )
    if not (sites := scope.query(SITES)).rows:
        return [*answers]
    conditions = {narrowed.condition.id: narrowed.condition for narrowed in scope.conditions()}
    names = {(row["series_id"], row["layer"]): row["name"] for row in sites.rows}

    def condition_of(row: Row) -> LabelledCondition:
        return conditions.get(row["condition_id"]) or conditions[None]

    def placed(row: Row) -> Row:
        condition = condition_of(row)
        if condition.is_searched:
            return {"where": names[row["series_id"], row["layer"]]}
        return {"where": condition.axes or axes.site_in_words(condition.values[axes.SITE.key])}

    def in_tiles(row: Row) -> Row:
        """A search has few sites, and they share one chart."""
        return {"where": "the largest components"} if condition_of(row).is_searched else {}

    points = scope.query(POINTS, **chosen).mapped(placed).mapped(lambda row: {"route": _ROUTES[row["what"]]})
    labels: dict[tuple[int, int], dict[int, str]] = {}
    for row in points.rows:
        labels.setdefault((row["series_id"], row["layer"]), {})[row["checkpoint_rank"]] = row["checkpoint"]

    def with_labels(row: Row) -> Row:
        ranks, checkpoints = zip(*sorted(labels[row["series_id"], row["layer"]].items()), strict=True)
        return {"ranks": list(ranks), "labels": list(checkpoints)}

    fit = ["method", *["seed"] * (len(sites.distinct("seed")) > 1)]
    site = ["task", "model", "where", "layer", *fit]
    varied = [Column(name, name.capitalize()) for name in ("method", "seed") if len(sites.distinct(name)) > 1]
    parts: list[Part] = [
        *answers,
        Table(
            "Each site's mask",
            sites,
            [
                Column("name", "Site", opens="concepts"),
                *varied,
                Column("checkpoint", "Checkpoint"),
                *(Column(name, heading, _text) for name, heading in _HEADINGS.items() if sites.values(name)),
            ],
            "The sparsest mask that is nearly as faithful on calibration as all gates open, measured on the test rows. "
            "Brackets hold 95% intervals. Its rivals are as many concepts in order of variance, and at random. "
            "A site's share is of the score itself, and not of what all heads and MLPs add to it. It is over 100% where ablating the site reverses the answer.",
            folded=max(Counter((row["task"], row["model"]) for row in sites.rows).values()) > _MOST_OPEN_ROWS,
        ),
        Excerpts(
            "The concepts with the largest effects",
            scope.query(CONCEPTS).mapped(placed).mapped(_effect_text),
            "A concept's effect is the fall in the logit difference when it alone is ablated; a negative one works against the behaviour. "
            "Beside it are the train prompts on which its code is highest and lowest, each with its answer and, struck out, its foil. "
            "A blue gate is selected.",
            [*site, "checkpoint"],
            layout="prompts",
        ),
        Figure(
            "The behaviour, and the layers that carry it",
            points.mapped(in_tiles),
            task_charts.tiles(points),
            ["task", "model", "where", *fit],
            folded=True,
        ),
    ]
    if points.most("checkpoint", per="model") == 1:
        return parts
    lineages = scope.query(LINEAGES, **chosen).mapped(placed).mapped(with_labels)
    caption = (
        "What one site's masked concepts bring back when the site is ablated. Transfer puts each checkpoint's concepts into the last "
        "checkpoint, and counts only what they gain over those of untrained weights."
    )
    return [
        *parts,
        Figure(
            "Concepts and their transfer", points, step_charts.views(points, [GAIN], "route", caption), site
        ),
        Figure(
            "Their effects through training",
            lineages,
            [task_charts.lineages(points, scope.thresholds)],
            site,
            folded=True,
        ),
    ]


_HEADINGS = {
    "site_share": "Site's share",
    "selected": "Selected",
    "k": "Of K",
    "gates": "Sum of gates",
    "faithfulness": "Faithfulness",
    "by_variance": "By variance",
    "at_random": "At random",
    "necessity": "Necessity",
}


def _text(value: object) -> str:
    return UNDEFINED if value is None else str(value)


def _effect_text(row: Row) -> Row:
    interval = f" [{number(row['effect_low'])}, {number(row['effect_high'])}]" * (
        row["effect_low"] is not None
    )
    return {"effect_text": f"effect {number(row['effect'])}{interval}"}


SECTION = Section(
    "What",
    "Which concepts carry it, and did they come first?",
    "A concept is a direction in the output of a head, an MLP or another site. A mask keeps a few concepts and ablates the rest. "
    "Its faithfulness is the share of the site's part in the score that those few bring back.",
    build,
    per_penalty=False,
)
