{% from "gates/selection.sql" import selection_of %}
{% from "lineage/lineage.sql" import with_chains %}
-- No nested loops: before the tables have statistics, one would make the join quadratic. A merge join would sort
-- every lineage.
CREATE OR REPLACE FUNCTION cdtrack.selection_spans(study text, min_correlation double precision)
RETURNS TABLE (
    model text, layer integer, method text, objective text, penalty double precision, seed integer, concept integer,
    selected boolean, streak integer, selected_since text, selected_checkpoints integer, checkpoints integer,
    series_id bigint, {{ series_types }}
) LANGUAGE sql STABLE ROWS 50000 SET jit = off SET enable_nestloop = off SET enable_mergejoin = off AS $$
{{ with_chains("selection_spans") }}, masks AS MATERIALIZED (
    -- These arrays run backwards too.
    SELECT series_id, layer, method, objective, penalty, seed,
           array_agg({{ selection_of("p") }} ORDER BY checkpoint_rank DESC) AS selections,
           array_agg(checkpoint ORDER BY checkpoint_rank DESC) AS labels
    FROM cdtrack.planned_results p
    WHERE p.study = selection_spans.study
    GROUP BY series_id, layer, method, seed, objective, penalty
), histories AS (
    -- A character for each checkpoint: 1 selected, 0 not, ? unknown. A missing matching leaves the rest unknown.
    SELECT series_id, model, layer, method, objective, penalty, seed, final_concept, masks.labels, {{ axes_of("chains") }},
           CASE WHEN link <> 'missing' THEN cardinality(concepts) END AS checkpoints,
           array_to_string(ARRAY(SELECT get_bit(unnest(selections[:cardinality(concepts)]), unnest(concepts))), '', '?')
           || CASE WHEN link = 'missing' THEN '?' ELSE '' END AS history
    FROM (SELECT * FROM chains, cdtrack.walk_back(ids, last_cell, min_correlation) OFFSET 0) AS chains
    JOIN masks USING (series_id, layer, method, seed)
    OFFSET 0
)
SELECT model, layer, method, objective, penalty, seed, final_concept,
       nullif(left(history, 1), '?') = '1', streak, labels[streak],
       CASE WHEN history NOT LIKE '%?%' THEN length(replace(history, '0', '')) END,
       checkpoints, series_id, {{ axes_of("histories") }}
FROM histories,
     LATERAL (SELECT CASE WHEN ltrim(history, '1') NOT LIKE '?%' THEN length(history) - length(ltrim(history, '1')) END) AS s (streak)
$$;

COMMENT ON FUNCTION cdtrack.selection_spans IS 'A row per concept of the last checkpoint, objective and penalty: whether it is selected there; streak, the checkpoints in a row, up to the last, at which its lineage is selected, starting at selected_since; and at how many of the lineage''s checkpoints it is selected in all. A value that an unfinished cell or a missing matching could change is NULL.';
