{% from "lineage/lineage.sql" import with_chains %}
CREATE OR REPLACE FUNCTION cdtrack.births(study text, min_correlation double precision)
RETURNS TABLE (
    model text, layer integer, method text, seed integer, concept integer, verdict text,
    checkpoint text, checkpoint_rank integer, traced_to text, first_correlation double precision,
    series_id bigint, {{ series_types }}
) LANGUAGE sql STABLE ROWS 10000 SET jit = off AS $$
{{ with_chains("births") }}
SELECT model, layer, method, seed, final_concept, verdict,
       CASE WHEN verdict IN ('born', 'from_first') THEN labels[length] END,
       CASE WHEN verdict IN ('born', 'from_first') THEN ranks[length] END,
       labels[length],
       (SELECT m.correlation FROM cdtrack.matched_concepts m
        WHERE (earlier_id, later_id, later_concept) = (ids[cardinality(ids)], ids[1], final_concept)),
       series_id, {{ axes_of("chains") }}
FROM chains, LATERAL (
    SELECT final_concept, cardinality(concepts) AS length,
           CASE WHEN (SELECT energy = 0 FROM cdtrack.concept_scores c WHERE (c.cell_id, c.concept) = (last_cell, final_concept)) THEN 'inactive'
                -- Concepts are paired on train, and one of a sparse dictionary that is silent there has no profile.
                WHEN (SELECT concept_rows IS NOT NULL FROM cdtrack.results WHERE cell_id = last_cell) AND NOT EXISTS (
                    SELECT FROM cdtrack.concept_profiles p WHERE (p.dictionary_id, p.concept) = (ids[1], final_concept) OFFSET 0
                ) THEN 'inactive'
                WHEN link = 'broken' THEN 'born'
                WHEN link = 'first' THEN 'from_first'
                ELSE 'incomplete'
           END AS verdict
    FROM cdtrack.walk_back(ids, last_cell, min_correlation)
    OFFSET 0
) AS judged
$$;

COMMENT ON FUNCTION cdtrack.births IS 'A row per concept of the last checkpoint: where its lineage starts. verdict is born (at checkpoint), from_first, incomplete (a matching is missing, and it is known only back to traced_to) or inactive (its code is zero on test or, in a sparse dictionary, on train). first_correlation, with its direct partner in the first checkpoint, is the baseline correlation.';
