"""What the concepts respond to."""

from cdtrack.report.parts import Excerpts, Part, Section
from cdtrack.report.snapshot import Scope

CONCEPTS = """
    WITH cells AS (
        SELECT DISTINCT ON (model, layer, method) cell_id, dictionary_id, model, model_kind, checkpoint,
               layer, method, objective, seed
        FROM cdtrack.cell_results
        WHERE {scope}
        ORDER BY model, layer, method, checkpoint_rank DESC, objective = 'downstream' DESC, objective, seed
    )
    SELECT model, model_kind, checkpoint, layer, method, objective, seed, c.*
    FROM cells, LATERAL (
        SELECT strongest.*, frequency, histogram, lowest, highest, promoted[:5] AS promoted, suppressed[:5] AS suppressed,
               ARRAY(
                   SELECT ARRAY[before, token, after]
                   FROM cdtrack.concept_passages p, cdtrack.excerpt(p.dictionary_id, position, start, stop)
                   WHERE (p.dictionary_id, p.concept) = (cells.dictionary_id, strongest.concept) AND place < 3
                   ORDER BY place
               ) AS passages,
               ARRAY(
                   -- The median, and the lowest of its examples.
                   SELECT ARRAY[before, token, after, round(100 * quantiles[place])::text]
                   FROM generate_subscripts(codes, 1) AS place,
                        cdtrack.excerpt(cells.dictionary_id, positions[place], starts[place], stops[place])
                   WHERE place > 3 AND place IN (4, cardinality(codes))
                   ORDER BY place
               ) AS weaker
        FROM (
            SELECT DISTINCT concept, gate, selected, tau, omega, effect
            FROM cdtrack.concept_results r
            WHERE r.cell_id = cells.cell_id
            ORDER BY tau DESC, concept
            LIMIT 8
        ) AS strongest
        LEFT JOIN cdtrack.concept_profiles p ON (p.dictionary_id, p.concept) = (cells.dictionary_id, strongest.concept)
        LEFT JOIN cdtrack.concept_tokens t ON (t.dictionary_id, t.concept) = (p.dictionary_id, p.concept)
    ) AS c
    ORDER BY model, layer, method = 'svd' DESC, method, tau DESC, concept
"""


def build(scope: Scope) -> list[Part]:
    concepts = scope.query(CONCEPTS)
    caption = (
        "The eight concepts with the largest τ at the latest finished checkpoint, each with the three train passages "
        "where its code is largest, and two from lower down, marked with their percentile. The bars count its codes from "
        "the lowest to the highest; ↑ and ↓ are tokens that it promotes and suppresses directly. A blue gate is selected. Grey text comes after the target token, and a causal "
        "model has not read it; a masked model saw all but the token. “cdtrack concepts” shows any cell in full."
    )
    pick = ["model", "layer", "method", "checkpoint", "objective", "seed"]
    return [Excerpts("Strongest passages", concepts, caption, pick)]


SECTION = Section(
    "Passages",
    "What do the concepts respond to?",
    "Each line is a passage on which the concept is most active, at the marked token; a few extremes suggest what a "
    "concept means, and do not show that it means only that.",
    build,
)
