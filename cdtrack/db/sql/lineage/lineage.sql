{# For a function of `study` and `min_correlation`: its checks, and then the start of its query. `chains` has a row for each
   site, method and seed, with the checkpoints that have that dictionary. Its arrays run backwards: place 1 is the last. #}
{% macro with_chains(function) -%}
SELECT cdtrack.require_study(study), cdtrack.require_share('min_correlation', min_correlation);

WITH chains AS MATERIALIZED (
    SELECT stats.*, {{ series_axes }}
    FROM (
        SELECT series_id, model, layer, method, seed,
               (array_agg(cell_id ORDER BY checkpoint_rank DESC))[1] AS last_cell,
               array_agg(dictionary_id ORDER BY checkpoint_rank DESC) AS ids,
               array_agg(checkpoint ORDER BY checkpoint_rank DESC) AS labels,
               array_agg(checkpoint_rank ORDER BY checkpoint_rank DESC) AS ranks
        FROM cdtrack.study_dictionaries d
        WHERE d.study = {{ function }}.study
        GROUP BY series_id, model, layer, method, seed
        HAVING count(*) > 1
    ) AS stats
    LEFT JOIN cdtrack.series_axes axes USING (series_id)
)
{%- endmacro %}
CREATE OR REPLACE FUNCTION cdtrack.lineage(study text, min_correlation double precision)
RETURNS TABLE (
    model text, layer integer, method text, seed integer, final_concept integer,
    checkpoint text, checkpoint_rank integer, concept integer, correlation double precision, link text,
    series_id bigint, {{ series_types }}
) LANGUAGE sql STABLE ROWS 50000 SET jit = off AS $$
{{ with_chains("lineage") }}
SELECT model, layer, method, seed, final_concept, labels[place], ranks[place], concepts[place], correlations[place],
       CASE WHEN place < cardinality(concepts) THEN 'linked' ELSE link END, series_id, {{ axes_of("chains") }}
FROM chains, LATERAL (
    SELECT *, generate_series(1, cardinality(concepts)) AS place FROM cdtrack.walk_back(ids, last_cell, min_correlation)
) AS steps
$$;

COMMENT ON FUNCTION cdtrack.lineage IS 'A row per concept of the last checkpoint and checkpoint that it can be traced back to, through links whose test correlation is at least min_correlation. concept is its number there, and correlation that with its partner in the checkpoint before. link is linked, or in a lineage''s earliest row: broken (born here), first (the study''s first checkpoint) or missing (not matched yet). Needs two checkpoints, and a finished cell of the last.';
