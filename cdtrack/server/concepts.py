"""A cell's concepts to search and sort, and a page for each."""

import re
from dataclasses import replace
from typing import Any

import altair as alt
import sqlalchemy as sa
from psycopg import sql

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.thresholds import Thresholds
from cdtrack.report import charts, task_charts
from cdtrack.report.charts import Measure
from cdtrack.report.parts import Figure, View
from cdtrack.report.snapshot import Result, Row
from cdtrack.server import cells, trail
from cdtrack.server.address import BadAddress, Parameters
from cdtrack.server.paging import Page

SORTS = ("tau", "omega", "gate", "effect", "energy", "frequency", "concept")
_LONGEST_SEARCH = 200

LISTED = """
    WITH shown AS (
        SELECT concept, gate, tau, omega, energy, effect, frequency, count(*) OVER () AS total
        FROM cdtrack.concept_scores
        LEFT JOIN (SELECT concept, effect FROM cdtrack.concept_effects WHERE dictionary_id = {dictionary}) AS e USING (concept)
        LEFT JOIN (SELECT concept, frequency FROM cdtrack.concept_profiles WHERE dictionary_id = {dictionary}) AS p USING (concept)
        WHERE cell_id = {cell} AND {filters}
        ORDER BY {order}, concept
        {page}
    )
    SELECT shown.*, ARRAY(
               SELECT token FROM unnest(promoted) WITH ORDINALITY AS tokens (token, place) WHERE place <= 5 OR token ~ {pattern} ORDER BY place
           ) AS promoted, before, token, after
    FROM shown
    LEFT JOIN cdtrack.concept_tokens t ON (t.dictionary_id, t.concept) = ({dictionary}, shown.concept)
    -- The strongest passage that the search matches, or else the strongest.
    LEFT JOIN LATERAL (
        SELECT before, token, after FROM cdtrack.concept_passages c, cdtrack.excerpt({dictionary}, c.position, c.start, c.stop)
        WHERE (c.dictionary_id, c.concept) = ({dictionary}, shown.concept) AND (place = 0 OR {pattern} IS NOT NULL)
        ORDER BY ({matches}) IS true DESC, place
        LIMIT 1
    ) AS passage ON true
    ORDER BY {order}, shown.concept
"""

# With the marks or without, so that a search can ask for the target token.
_MATCHES = "concat(before, '⟦', token, '⟧', after) ~ {pattern} OR concat(before, token, after) ~ {pattern}"
_FOUND = """concept IN (
            SELECT concept FROM cdtrack.concept_passages
            WHERE dictionary_id = {dictionary} AND ((position, start, stop) IN (
                SELECT position, start, stop FROM cdtrack.passage_excerpts
                WHERE input_id = (SELECT input_id FROM cdtrack.dictionaries WHERE id = {dictionary})
                  AND ({matches})
            )) IS true
            UNION SELECT concept FROM cdtrack.concept_tokens
            WHERE dictionary_id = {dictionary} AND array_to_string(promoted, chr(31)) ~ {pattern}
            UNION SELECT concept FROM cdtrack.concept_scores WHERE cell_id = {cell} AND concept::text = {text}
        )"""

SCORES = """
    SELECT concept, gate, tau, omega, energy, effect, effect_low, effect_high, attribution, frequency, mean,
           promoted, promoted_logits, suppressed, suppressed_logits
    FROM (SELECT *, {dictionary} AS dictionary_id FROM cdtrack.concept_scores WHERE cell_id = {cell} AND concept = {concept}) AS scores
    LEFT JOIN cdtrack.concept_effects USING (dictionary_id, concept)
    LEFT JOIN cdtrack.concept_profiles USING (dictionary_id, concept)
    LEFT JOIN cdtrack.concept_tokens USING (dictionary_id, concept)
"""

EXAMPLES = """
    SELECT quantile, code, before, token, after
    FROM (
        SELECT NULL AS quantile, code, position, start, stop FROM cdtrack.concept_passages
        WHERE dictionary_id = {dictionary} AND concept = {concept}
        UNION ALL
        SELECT example.* FROM cdtrack.concept_profiles,
                          unnest(quantiles, codes, positions, starts, stops) AS example (quantile, code, position, start, stop)
        WHERE dictionary_id = {dictionary} AND concept = {concept} AND NOT EXISTS (
            SELECT FROM cdtrack.concept_passages c
            WHERE (c.dictionary_id, c.concept, c.position, c.start) = ({dictionary}, {concept}, example.position, example.start)
        )
    ) AS examples, cdtrack.excerpt({dictionary}, position, start, stop)
    ORDER BY code DESC
"""

PROMPTS = """
    SELECT extreme, code, prompt, answer, foil, suffix
    FROM cdtrack.concept_prompts c
    JOIN cdtrack.dictionaries d ON d.id = c.dictionary_id
    JOIN cdtrack.inputs i ON i.id = d.input_id
    JOIN cdtrack.task_rows r ON (r.dataset_id, r.split, r.position) = (i.dataset_id, 'train', c.position)
    WHERE dictionary_id = {dictionary} AND concept = {concept}
    ORDER BY code DESC, extreme, place
"""

HISTOGRAM = """
    SELECT lowest + (bin - 1) * width AS low, lowest + bin * width AS high, n
    FROM cdtrack.concept_profiles, unnest(histogram) WITH ORDINALITY AS bins (n, bin),
         LATERAL (SELECT (highest - lowest) / cardinality(histogram) AS width) AS step
    WHERE dictionary_id = {dictionary} AND concept = {concept}
    ORDER BY bin
"""

LINEAGE = """
    WITH RECURSIVE checkpoints AS MATERIALIZED (
        -- `place` counts only the checkpoints that have this dictionary: a search skips some.
        SELECT model, checkpoint, checkpoint_rank, row_number() OVER (ORDER BY checkpoint_rank) AS place, min(dictionary_id) AS dictionary_id,
               min(cell_id) FILTER (WHERE objective = {objective} AND penalty = {penalty} AND kl IS NOT NULL) AS cell_id
        FROM cdtrack.planned_results
        WHERE {scope} AND (series_id, layer, method, seed) = ({series_id}, {layer}, {method}, {seed})
        GROUP BY model, checkpoint, checkpoint_rank
    ), walk (place, dictionary_id, concept, way) AS (
        SELECT place, dictionary_id, {concept}::integer, 0 FROM checkpoints WHERE checkpoint_rank = {checkpoint_rank}
        UNION ALL
        SELECT next.place, next.dictionary_id, partner.concept, partner.way
        FROM walk, checkpoints next, LATERAL (
            SELECT earlier_concept, -1, correlation FROM cdtrack.matched_concepts
            WHERE walk.way <= 0 AND next.place = walk.place - 1
              AND (earlier_id, later_id, later_concept) = (next.dictionary_id, walk.dictionary_id, walk.concept)
            UNION ALL
            SELECT later_concept, 1, correlation FROM cdtrack.matched_concepts
            WHERE walk.way >= 0 AND next.place = walk.place + 1
              AND (earlier_id, later_id, earlier_concept) = (walk.dictionary_id, next.dictionary_id, walk.concept)
        ) AS partner (concept, way, correlation)
        WHERE partner.correlation >= {min_correlation}
    )
    -- correlation and link are as in the function lineage.
    SELECT model, checkpoint, checkpoint_rank, concept, correlation, gate, tau, effect, dictionary_id IS NOT NULL AS is_done,
           CASE WHEN concept IS NULL THEN NULL WHEN place = 1 THEN 'first' WHEN correlation >= {min_correlation} THEN 'linked'
                WHEN EXISTS (SELECT FROM cdtrack.matchings WHERE (earlier_id, later_id) = (previous_id, dictionary_id)) THEN 'broken'
                ELSE 'missing' END AS link,
           CASE WHEN concept IS NOT NULL THEN cell_id END AS cell_id
    FROM (SELECT *, lag(dictionary_id) OVER (ORDER BY place) AS previous_id FROM checkpoints) AS own
    LEFT JOIN walk USING (place, dictionary_id)
    LEFT JOIN cdtrack.concept_scores USING (cell_id, concept)
    LEFT JOIN cdtrack.concept_effects USING (dictionary_id, concept)
    LEFT JOIN cdtrack.matched_concepts ON (earlier_id, later_id, later_concept) = (previous_id, dictionary_id, concept)
    ORDER BY checkpoint_rank
"""


def _ids(place: Row, result: Row | None) -> dict[str, int]:
    if result is None:
        raise CdtrackError(f"Cell {place['cell_id']} has no concepts yet: it is {place['state']}.")
    return {"cell": result["cell_id"], "dictionary": result["dictionary_id"]}


def _in_any_case(text: str) -> str:
    """A regular expression. Under the locale C, the database itself knows the cases of ASCII letters alone."""
    if len(text) > _LONGEST_SEARCH:
        raise BadAddress(f"A search may have at most {_LONGEST_SEARCH} characters.")
    cases = (
        {case for case in (character, character.lower(), character.upper()) if len(case) == 1}
        for character in text
    )
    return "".join("[" + "".join(re.escape(case) for case in sorted(alike)) + "]" for alike in cases)


def _pieces(passage: Row, search: str) -> list[list[tuple[str, bool]]]:
    """What is before the token, the token and what is after it, each cut where the search's first match begins and ends."""
    before, token, after = (passage[part] or "" for part in ("before", "token", "after"))
    has_marks = "⟦" in search or "⟧" in search
    text = f"{before}⟦{token}⟧{after}" if has_marks else before + token + after
    start, stop = hit.span() if (hit := re.search(re.escape(search), text, re.IGNORECASE)) else (0, 0)
    parts, offset = [], 0
    for part in (before, token, after):
        low, high = max(0, start - offset), max(0, stop - offset)
        cut = (part[:low], False), (part[low:high], True), (part[high:], False)
        parts.append([piece for piece in cut if piece[0]])
        offset += len(part) + has_marks
    return parts


def listed(database: sa.Engine, thresholds: Thresholds, parameters: Parameters) -> dict[str, Any]:
    sort, text, selected = (
        parameters.choice("sort", SORTS) if "sort" in parameters else None,
        parameters.text("search", ""),
        "selected" in parameters,
    )
    with cells.opened(database, thresholds, parameters) as (scope, place, result):
        ids = _ids(place, result)
        tests: list[sql.Composable] = [sql.SQL("gate > 0.5" if selected else "true")]
        pattern = _in_any_case(text) or None
        search = {"pattern": pattern, "matches": sql.SQL(_MATCHES).format(pattern=pattern)}
        tests += [sql.SQL(_FOUND).format(text=text, **search, **ids)] * bool(text)
        sort = sort or ("effect" if place["task"] else SORTS[0])
        order = sql.SQL(
            {"concept": "1", "effect": "abs(effect) DESC NULLS LAST"}.get(sort, f"{sort} DESC NULLS LAST")
        )
        page = Page.of(
            scope, parameters, LISTED, filters=sql.SQL(" AND ").join(tests), order=order, **search, **ids
        )
        steps = trail.of(scope, place)
    page = replace(page, result=page.result.mapped(lambda row: {"pieces": _pieces(row, text)}))
    choices = {"search": text, "sort": sort, "selected": "on" * selected}
    return {
        "study": scope.study,
        "place": place,
        "result": result,
        "trail": steps,
        "page": page,
        "choices": choices,
        "sorts": SORTS,
    }


def detail(database: sa.Engine, thresholds: Thresholds, parameters: Parameters) -> dict[str, Any]:
    with cells.opened(database, thresholds, parameters) as (scope, place, result):
        ids = _ids(place, result) | {"concept": parameters.whole("concept")}
        if not (scores := scope.query(SCORES, **ids)).rows:
            raise CdtrackError(f"Cell {ids['cell']} has no concept {ids['concept']}, or it never fires.")
        histogram, examples = scope.query(HISTOGRAM, **ids), scope.query(EXAMPLES, **ids)
        prompts, steps = scope.query(PROMPTS, **ids), trail.of(scope, place)
        line = {
            name: place[name]
            for name in ("series_id", "layer", "method", "seed", "objective", "penalty", "checkpoint_rank")
        }
        lineage = scope.query(
            LINEAGE, concept=ids["concept"], min_correlation=thresholds.min_correlation, **line
        )
    unit = "tokens" if place["positions"] == "all" else "examples"
    return {
        "study": scope.study,
        "place": place,
        "result": result,
        "scores": scores,
        "examples": examples,
        "prompts": prompts,
        "trail": steps,
        "unit": unit,
        "figures": [
            Figure("Its codes", histogram, [_histogram(unit)]),
            Figure("Its lineage through training", lineage, [_lineage(lineage, thresholds)]),
        ],
    }


def _histogram(unit: str) -> View:
    bars = (
        charts.base()
        .transform_calculate(zero="0")
        .mark_rect(color=charts.BLUE, opacity=0.75, stroke="white", minBandSize=4)
        .encode(
            x=alt.X("low:Q", title="Code", scale=alt.Scale(zero=False)),
            x2=alt.X2("high"),
            y=alt.Y("n:Q", title=f"Train {unit}", scale=alt.Scale(type="sqrt"), axis=alt.Axis(tickCount=4)),
            y2=alt.Y2("zero"),
            tooltip=charts.tips(
                Measure("low", "From"), Measure("high", "To"), charts.cases(unit.capitalize())
            ),
        )
    )
    return View(
        bars.properties(width=640, height=130),
        "Its codes that are not zero, counted on a scale of square roots so that a thin tail shows.",
    )


def _lineage(lineage: Result, thresholds: Thresholds) -> View:
    width = min(charts.WIDTH - 60, max(320, 120 * len(lineage.rows)))
    measures = [
        Measure("gate", "Gate", ".2f"),
        Measure("tau", "τ"),
        *[Measure("effect", "Effect")] * bool(lineage.values("effect")),
    ]
    correlation = Measure("correlation", "Correlation with the checkpoint before", ".2f")
    x = charts.checkpoints(lineage, width=width)
    undone = lineage.where(is_done=False).values("checkpoint")

    def panel(measure: Measure) -> Any:
        frame = alt.Chart().encode(x=x if measure is measures[-1] else charts.changed(x, axis=None))
        line = frame.encode(
            y=alt.Y(f"{measure.column}:Q", title=measure.title, axis=alt.Axis(tickCount=3, format=".2~g"))
        )
        return alt.layer(
            frame.mark_rule(color="#f1f2f5", aria=False),
            line.mark_line(color=charts.BLUE),
            line.mark_point(size=80, filled=True, color=charts.BLUE, opacity=1).encode(
                shape=task_charts.LINKS,
                tooltip=charts.tips("checkpoint", "concept", correlation, "link", *measures),
            ),
        ).properties(width=width, height=80)

    return View(
        alt.vconcat(*map(panel, measures), data=charts.ROWS, spacing=12),
        f"The concept is followed both ways while its codes correlate with one of the next checkpoint's by at least {thresholds.min_correlation:g}. "
        f"Its number changes on the way. {task_charts.LINK_SHAPES} A click on a point opens it at that checkpoint."
        + (f" {', '.join(undone)}: not done, so the lineage cannot be followed there." if undone else ""),
    )
