"""Which heads and MLPs carry a task, and since when."""

from cdtrack.report import circuit_charts, findings, step_charts
from cdtrack.report.findings import NAME
from cdtrack.report.parts import Column, Figure, Part, Section, Table
from cdtrack.report.snapshot import Result, Row, StudyScope
from cdtrack.report.task_charts import EFFECT
from cdtrack.report.words import number, percent, whole

# Effects are drawn as shares of a run's largest clean-less-empty score. Its floor keeps noise from filling the scale.
_WHOLES = """
    wholes AS (
        SELECT series_id, greatest(max(logit_diff_clean - logit_diff_empty), 0.2) AS whole
        FROM cdtrack.circuit_cells WHERE {scope} GROUP BY series_id
    )"""

COMPONENTS = f"""
    WITH {_WHOLES}
    SELECT task, model, checkpoint, checkpoint_rank, cell_id, component, layer, head, in_circuit, verdict, whole,
           coalesce(head::text, CASE site WHEN 'mlp' THEN 'MLP' ELSE site END) AS place,
           coalesce(head, CASE site WHEN 'mlp' THEN 10001 ELSE 10000 END) AS place_rank,
           effect, effect_low, effect_high, direct_effect, mean_effect, attribution,
           previous_token_score, duplicate_token_score, induction_score,
           checkpoint_rank = max(checkpoint_rank) OVER (PARTITION BY series_id) AS is_preferred
    FROM cdtrack.components JOIN wholes USING (series_id)
    WHERE {{scope}}
    ORDER BY task, model, checkpoint_rank, position
"""

THROUGH_TRAINING = f"""
    WITH {_WHOLES}, main AS (
        SELECT series_id, component,
               row_number() OVER (PARTITION BY series_id ORDER BY max(greatest(abs(effect), abs(direct_effect))) DESC NULLS LAST, component) AS place
        FROM cdtrack.components
        WHERE {{scope}}
        GROUP BY series_id, component
        HAVING bool_or(in_circuit OR verdict NOT IN ('unsure', 'no_effect'))
    ), tiles AS (
        SELECT task, model, checkpoint, checkpoint_rank, cell_id, component, position, in_circuit, verdict, whole,
               effect, effect_low, effect_high, direct_effect, mean_effect, attribution
        FROM cdtrack.components JOIN main USING (series_id, component) JOIN wholes USING (series_id)
        WHERE {{scope}} AND place <= 24
    ), curve AS (
        -- On all rows if the study has the stage behaviour, and otherwise on the test rows.
        SELECT DISTINCT ON (task, model, checkpoint_rank) task, model, checkpoint, checkpoint_rank, accuracy
        FROM (SELECT task, model, checkpoint, checkpoint_rank, accuracy, n FROM cdtrack.behaviour_curves WHERE {{scope}}
              UNION ALL
              SELECT task, model, checkpoint, checkpoint_rank, accuracy_clean, n_test FROM cdtrack.circuit_cells WHERE {{scope}}) AS points
        -- Without the checkpoints that have no circuit, whose empty columns would pass for effects of zero.
        WHERE accuracy IS NOT NULL AND (task, model, checkpoint_rank) IN (SELECT task, model, checkpoint_rank FROM tiles)
        ORDER BY task, model, checkpoint_rank, n DESC
    )
    -- One row for each tile, and one for each point of the curve.
    SELECT *, NULL AS accuracy FROM tiles
    UNION ALL
    SELECT task, model, checkpoint, checkpoint_rank, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, accuracy
    FROM curve
    ORDER BY task, model, checkpoint_rank, position
"""

# Each checkpoint's best circuit or, if none is faithful, the one that comes nearest.
BEST = """
    SELECT DISTINCT ON (task, model, checkpoint_rank)
           task, model, checkpoint, c.cell_id, is_best, penalty, c.size, faithfulness, faithfulness_low, faithfulness_high,
           faithfulness_without, faithfulness_random, accuracy, accuracy_clean, accuracy_empty,
           overlap_previous, overlap_last, last_faithfulness, overlap_halves
    FROM cdtrack.circuit_overlaps
    LEFT JOIN cdtrack.circuits c USING (study, task, model, checkpoint, checkpoint_rank)
    WHERE {scope}
    ORDER BY task, model, checkpoint_rank, is_best DESC, abs(calibration_faithfulness - 1)
"""

LAST = f"""
    SELECT task, model, checkpoint, cell_id, component, {NAME} AS name, CASE WHEN in_circuit THEN 'yes' ELSE 'no' END AS in_circuit,
           replace(verdict, '_', ' ') AS verdict, effect, effect_low, effect_high, direct_effect, mean_effect,
           (SELECT string_agg(role || ' ' || round(score::numeric, 2), ', ' ORDER BY role) FROM cdtrack.head_roles r
            WHERE {{scope}} AND (r.model, r.task, r.layer, r.head) = (main.model, main.task, main.layer, main.head)) AS roles
    FROM (
        SELECT *, row_number() OVER (PARTITION BY series_id ORDER BY greatest(abs(effect), abs(direct_effect), abs(mean_effect)) DESC, position) AS place
        FROM cdtrack.components c
        WHERE {{scope}} AND (in_circuit OR verdict NOT IN ('unsure', 'no_effect'))
          AND checkpoint_rank = (SELECT max(checkpoint_rank) FROM cdtrack.circuit_cells WHERE series_id = c.series_id)
    ) AS main
    WHERE place <= 8
    ORDER BY task, model, place
"""

EFFECTS = f"""
    WITH main AS MATERIALIZED (
        SELECT task, model, site, layer, head, verdict, checkpoint AS onset, checkpoint_low AS onset_low, checkpoint_high AS onset_high,
               row_number() OVER (PARTITION BY task, model ORDER BY rise DESC, layer, head) AS place
        FROM cdtrack.timeline_at({{study}}, {{min_accuracy}}) WHERE what = 'component' AND verdict <> 'absent' AND checkpoints > 1
    )
    SELECT task, model, name, coalesce(layer || '.' || head, site || ' ' || layer) AS component, checkpoint, checkpoint_rank, step, cell_id,
           sign * gain AS effect, least(sign * gain_low, sign * gain_high) AS effect_low, greatest(sign * gain_low, sign * gain_high) AS effect_high,
           verdict, onset, onset_low, onset_high
    FROM (SELECT *, {NAME} AS name FROM cdtrack.timeline_points({{study}}, {{min_accuracy}}) WHERE what = 'component') AS points
    JOIN (SELECT task, model, {NAME} AS name, place, verdict, onset, onset_low, onset_high FROM main) AS named USING (task, model, name)
    WHERE place <= 6
    ORDER BY task, model, place, checkpoint_rank
"""

# For a model without circuits.
SITES = f"""
    SELECT * FROM (
        SELECT DISTINCT ON (task, model, name) task, model, name, layer, checkpoint, cell_id, replace(site_verdict, '_', ' ') AS verdict, site_effect AS effect,
               site_effect - 1.96 * site_effect_error AS effect_low, site_effect + 1.96 * site_effect_error AS effect_high,
               (SELECT min(site_share) FROM cdtrack.cell_results r WHERE {{scope}} AND r.cell_id = m.cell_id) AS site_share
        FROM cdtrack.timeline_masks({{study}}) m
        JOIN (SELECT series_id, layer, method, seed, site_verdict FROM cdtrack.site_verdicts({{study}})) AS v USING (series_id, layer, method, seed)
        JOIN (SELECT series_id, split_part(site, ' ', 1) AS site, nullif(split_part(site, ' ', 2), '') AS head, positions FROM cdtrack.series_axes) AS axes USING (series_id),
        LATERAL (SELECT {NAME} || CASE WHEN positions = 'all' THEN ' at all positions' ELSE '' END AS name) AS named
        WHERE site_verdict IS NOT NULL AND (task, model) NOT IN (SELECT task, model FROM cdtrack.circuit_cells WHERE {{scope}})
        ORDER BY task, model, name, checkpoint_rank DESC, is_transfer, seed, method, series_id
    ) AS sites
    ORDER BY task, model, layer DESC, name
"""


def build(scope: StudyScope) -> list[Part]:
    sites, components = scope.query(SITES), scope.query(COMPONENTS)
    parts: list[Part] = [
        *findings.answers(
            scope,
            "where",
            otherwise="No place is named. That takes a behaviour that the model has, and a component or site with a clear effect on it.",
        ),
        Figure("The effect of each site", sites, [circuit_charts.sites()], ["task", "model"]),
    ]
    if not components.rows:
        return parts
    parts += [map_of(components, ["task", "model", "checkpoint"]), _components(scope.query(LAST))]
    points = scope.query(THROUGH_TRAINING)
    if points.most("checkpoint", per="model") > 1:
        effects = scope.query(EFFECTS, min_accuracy=scope.thresholds.min_accuracy)
        caption = "The fall in the logit difference when one component is ablated, for the six in which it grows most."
        parts += [
            Figure(
                "Components through training",
                effects,
                step_charts.views(effects, [EFFECT], "name", caption),
                ["task", "model"],
            ),
            Figure(
                "Components by checkpoint",
                points,
                circuit_charts.through_training(points),
                ["task", "model"],
                folded=True,
            ),
        ]
    return [*parts, _table(scope.query(BEST))]


def map_of(components: Result, pick: list[str]) -> Figure:
    return Figure("Layers by heads", components, circuit_charts.maps(components), pick)


def _components(last: Result) -> Table:
    effects = {
        "effect": "Effect",
        "effect_low": "95% low",
        "effect_high": "95% high",
        "direct_effect": "Direct effect",
        "mean_effect": "Under the mean",
    }
    if all(row["mean_effect"] == row["effect"] for row in last.rows):
        del effects["mean_effect"]
    columns = [
        Column("name", "Component", opens="component"),
        Column("in_circuit", "In the circuit"),
        Column("verdict", "Verdict"),
        *[Column("roles", "Attention score")] * bool(last.values("roles")),
        *(Column(name, heading, number) for name, heading in effects.items() if last.values(name)),
    ]
    caption = "Up to eight, at the last checkpoint. Effects are falls in the logit difference, with their 95% interval."
    if last.values("roles"):
        caption += " An attention score is measured on random tokens, so it does not show what the head does in this task."
    return Table("The main components", last, columns, caption)


def _table(best: Result) -> Table:
    def note(row: Row) -> Row:
        if row["cell_id"] is None:
            return {"note": "not done"}
        return {
            "note": "" if row["is_best"] else "nothing fitted" if row["penalty"] is None else "not faithful"
        }

    shares = {
        "faithfulness": "Faithfulness",
        "faithfulness_without": "Of its complement",
        "faithfulness_random": "Of random circuits",
        "accuracy": "Accuracy",
        "accuracy_empty": "With none",
        "overlap_previous": "Overlap with the one before",
        "overlap_last": "With the last",
        "overlap_halves": "Of two halves",
        "last_faithfulness": "The last's faithfulness here",
    }
    columns = [
        Column("checkpoint", "Checkpoint", opens="cell"),
        Column("size", "Components", whole),
        *(Column(name, heading, percent) for name, heading in shares.items() if best.values(name)),
        Column("note", "Note"),
    ]
    caption = "Two circuits fitted to halves of train show how much overlap is lost to noise alone." * bool(
        best.values("overlap_halves")
    )
    return Table("Each checkpoint's best circuit", best.mapped(note), columns, caption, folded=True)


SECTION = Section(
    "Where",
    "Which heads and MLPs carry it?",
    "A component is a head or an MLP; head 1.0 is head 0 of layer 1. To ablate one is to replace its output by its mean, or by that on a "
    "counterfactual prompt. A circuit is a small set that keeps the behaviour when all others are ablated. An effect is how far the "
    "logit difference falls when one alone is ablated. Later layers may make up for that loss, which its direct effect then shows.",
    build,
    per_penalty=False,
)
