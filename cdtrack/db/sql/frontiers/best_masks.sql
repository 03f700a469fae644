{# The query, for a function with these three arguments. A report calls onset dozens of times in one statement, and
   PostgreSQL would plan a function within it afresh for each call. #}
{% macro best_masks(function) -%}
WITH ranked AS (
    SELECT *, count(kl) OVER site = count(*) OVER site AS finished,
           row_number() OVER (
               site ORDER BY compared_occupancy <= max_occupancy DESC NULLS LAST,
                             calibration_kl_recovered DESC NULLS LAST, soft_occupancy, penalty
           ) AS place
    FROM cdtrack.planned_results p
    WHERE p.study = {{ function }}.study AND p.objective = {{ function }}.objective
    WINDOW site AS (PARTITION BY checkpoint_rank, layer_rank, seed, series_id, method)
), stats AS (
    SELECT model, layer, method, seed, layer_rank, checkpoint, checkpoint_rank, step, finished, chosen.*,
           kl_mean, cdtrack.recovered(kl_full, kl_mean) AS ceiling, cdtrack.is_weak(kl_mean, kl_mean_low) AS weak_site,
           series_id, {{ series_axes }}, CASE WHEN finished AND compared_occupancy <= max_occupancy THEN compared_occupancy END AS compared_occupancy
    FROM ranked LEFT JOIN cdtrack.series_axes axes USING (series_id)
    LEFT JOIN LATERAL (
        SELECT cell_id, penalty, soft_occupancy, kl_recovered, kl_recovered_low, kl_recovered_high
        WHERE finished AND compared_occupancy <= max_occupancy
    ) AS chosen ON true
    WHERE place = 1
)
SELECT * FROM stats
{%- endmacro %}
CREATE OR REPLACE FUNCTION cdtrack.best_masks(study text, objective text, max_occupancy double precision)
RETURNS TABLE (
    model text, layer integer, method text, seed integer, layer_rank integer,
    checkpoint text, checkpoint_rank integer, step bigint, finished boolean,
    cell_id bigint, penalty double precision, soft_occupancy double precision,
    kl_recovered double precision, kl_recovered_low double precision, kl_recovered_high double precision,
    kl_mean double precision, ceiling double precision, weak_site boolean,
    series_id bigint, {{ series_types }}, compared_occupancy double precision
) LANGUAGE sql STABLE SET jit = off AS $$
SELECT cdtrack.require_objective(study, objective), cdtrack.require_share('max_occupancy', max_occupancy);

{{ best_masks("best_masks") }}
$$;

COMMENT ON FUNCTION cdtrack.best_masks IS 'A row per model, layer, method, seed and checkpoint: of the masks within that soft occupancy, the one with the best calibration_kl_recovered (then the sparsest), with its test figures. The mask''s columns are NULL if there is none, or until every penalty is finished. ceiling is kl_recovered with all gates open.';
