-- Of the joins, only a hash join reads `pairs` once for the whole walk, and not again at each step.
CREATE OR REPLACE FUNCTION cdtrack.walk_back(dictionary_ids bigint[], last_cell bigint, min_correlation double precision)
RETURNS TABLE (final_concept integer, concepts integer[], correlations double precision[], link text)
LANGUAGE sql STABLE STRICT PARALLEL SAFE ROWS 100 SET jit = off SET enable_nestloop = off SET enable_mergejoin = off AS $$
WITH RECURSIVE pairs AS MATERIALIZED (
    SELECT place::integer, m.*
    FROM unnest(dictionary_ids) WITH ORDINALITY AS later (id, place), LATERAL (
        SELECT later_concept, earlier_concept, correlation FROM cdtrack.matched_concepts
        WHERE (earlier_id, later_id) = (dictionary_ids[place + 1], later.id)
        OFFSET 0
    ) AS m
), back (place, partner, correlation, concepts, correlations) AS (
    -- The walk starts one step beyond the last checkpoint, where each concept is its own partner.
    SELECT 0, concept, 1::float8, '{}'::integer[], '{}'::float8[] FROM cdtrack.concept_scores WHERE cell_id = last_cell
    UNION ALL
    SELECT b.place + 1, p.earlier_concept, p.correlation, b.concepts || b.partner, b.correlations || p.correlation
    FROM back b LEFT JOIN pairs p ON (p.place, p.later_concept) = (b.place + 1, b.partner)
    WHERE b.correlation >= min_correlation
)
SELECT concepts[1], concepts, correlations,
       CASE WHEN place = cardinality(dictionary_ids) THEN 'first'
            WHEN partner IS NOT NULL OR EXISTS (
                SELECT FROM cdtrack.matchings WHERE (earlier_id, later_id) = (dictionary_ids[place + 1], dictionary_ids[place]) OFFSET 0
            ) THEN 'broken'
            ELSE 'missing'
       END
FROM back WHERE (correlation >= min_correlation) IS NOT true
$$;

COMMENT ON FUNCTION cdtrack.walk_back IS 'The lineage of each concept of last_cell, through dictionaries that are listed from the last checkpoint back. Its arrays run backwards too: its number at each checkpoint, and its correlation with its partner in the one before. link says why it ends, as in lineage.';
