{% from "formulas/standard_error.sql" import standard_error %}
{# Resamples times the column `sign`, which is 1 or -1. #}
{% macro signed(resamples) -%}
CASE WHEN sign = 1 THEN {{ resamples }} WHEN {{ resamples }} IS NOT NULL THEN ARRAY(SELECT -unnest({{ resamples }})) END
{%- endmacro %}
{# The resamples of a component's row of measure_points, which leaves them out. #}
{% macro component_resamples(point) -%}
(
    SELECT {{ signed("effect_resamples") }} FROM cdtrack.circuit_components c
    WHERE (c.cell_id, c.position) = ({{ point }}.cell_id, {{ point }}.component_position)
)
{%- endmacro %}
{# In nats, as LEAST_EFFECT in study/search/rounds.py. #}
{% set least_effect = 0.1 %}
CREATE OR REPLACE FUNCTION cdtrack.measure_points(study_name text, min_accuracy double precision)
RETURNS TABLE (
    model text, task text, what text, site text, layer integer, head integer, method text, seed integer, series_id bigint,
    checkpoint text, checkpoint_rank integer, step bigint, cell_id bigint, is_final boolean,
    sign integer, untrained double precision, gain double precision, gain_low double precision, gain_high double precision,
    resamples real[], small double precision, doubt text, component_position integer
) LANGUAGE sql STABLE SET jit = off AS $$
SELECT cdtrack.require_study(study_name), cdtrack.require_share('min_accuracy', min_accuracy);

WITH own AS (
    SELECT id AS study_id FROM cdtrack.studies WHERE name = study_name
), open_searches AS (
    SELECT model, stage FROM cdtrack.searches JOIN own USING (study_id) WHERE stage IS NOT NULL
), behaviour AS (
    SELECT DISTINCT ON (model, task, checkpoint_rank)
           model, task, 'behaviour', NULL, NULL::integer, NULL::integer, NULL, NULL::integer, NULL::bigint,
           checkpoint, checkpoint_rank, step, c.cell_id,
           c.accuracy IS NOT NULL AND (model, 'behaviour') NOT IN (TABLE open_searches),
           1, c.chance, c.accuracy - c.chance, c.accuracy_low - c.chance, c.accuracy_high - c.chance,
           CASE WHEN accuracy_resamples IS NOT NULL THEN ARRAY(SELECT (unnest(accuracy_resamples) - c.chance)::real) END,
           greatest(min_accuracy - c.chance, (1 - c.chance) / 10),
           CASE WHEN blind_accuracy >= min_accuracy THEN format(
               'An answer that ignores the prompt is right on %s of the rows. Add rows in which the usual answers are wrong.',
               cdtrack.percent(blind_accuracy)) END, NULL::integer
    FROM cdtrack.task_curves c
    JOIN (SELECT task, blind_accuracy FROM cdtrack.study_tasks JOIN own USING (study_id)) AS named USING (task)
    LEFT JOIN cdtrack.behaviour_results b ON b.cell_id = c.cell_id AND c.accuracy IS NOT NULL
    WHERE c.study = study_name
    ORDER BY model, task, checkpoint_rank, c.accuracy IS NULL, c.series_id
), circuits AS (
    SELECT *, bool_and(is_done) OVER run AND model NOT IN (SELECT model FROM open_searches WHERE stage <> 'concepts') AS is_final,
           max(abs(logit_diff_clean - logit_diff_empty)) OVER run AS whole
    FROM cdtrack.circuit_cells c
    WHERE c.study = study_name AND objective IS NULL
    WINDOW run AS (PARTITION BY model, task)
), components AS (
    SELECT model, task, 'component', site, layer, head, NULL, NULL::integer, NULL::bigint,
           checkpoint, checkpoint_rank, step, cell_id, is_final,
           sign, 0, sign * effect, sign * effect - 1.96 * error, sign * effect + 1.96 * error,
           NULL::real[], small,
           CASE WHEN matters AND abs(peak) < small
                THEN 'Its own effect is small, but its direct effect or its effect under the mean is not: see components.' END,
           CASE WHEN has_resamples THEN position END
    FROM (
        SELECT *, first_value(effect) OVER (component ORDER BY abs(effect) DESC) AS peak, bool_or(is_large) OVER component AS matters
        FROM (
            SELECT model, task, checkpoint, checkpoint_rank, step, cell_id, is_final, position, component, site, layer, head, effect,
                   {{ standard_error("effect_resamples") }} AS error, effect_resamples IS NOT NULL AS has_resamples, small,
                   verdict IN ('supports', 'opposes', 'compensated') AND greatest(abs(mean_effect), abs(direct_effect)) >= small AS is_large
            FROM circuits JOIN cdtrack.circuit_components USING (cell_id),
                 LATERAL (SELECT greatest({{ least_effect }}, 0.05 * whole) AS small) AS least_rise
            WHERE is_done AND effect IS NOT NULL
            -- So that the resamples are not sorted.
            OFFSET 0
        ) AS effects
        WINDOW component AS (PARTITION BY component, model, task)
    ) AS measured, LATERAL (SELECT CASE WHEN peak < 0 THEN -1 ELSE 1 END AS sign) AS direction
), masks AS MATERIALIZED (
    SELECT m.*, recovered_resamples, split_part(axes.site, ' ', 1) AS site, nullif(split_part(axes.site, ' ', 2), '')::integer AS head,
           finished AND NOT (is_searched AND m.model IN (SELECT model FROM open_searches)) AS is_final,
           CASE WHEN first_value(site_effect) OVER (site ORDER BY abs(site_effect) DESC NULLS LAST) < 0 THEN -1 ELSE 1 END AS sign,
           max(abs(site_effect)) OVER site AS largest_effect, max(abs(recovered)) OVER site AS most_recovered,
           greatest({{ least_effect }}, max(CASE WHEN has_foil THEN 0.05 * logit_diff_clean END) OVER site) AS small
    FROM cdtrack.timeline_masks(study_name) m
    JOIN cdtrack.series ON series.id = m.series_id
    JOIN cdtrack.series_axes axes ON axes.series_id = m.series_id
    JOIN cdtrack.study_tasks named ON (named.study_id, named.task) = (series.study_id, m.task)
    LEFT JOIN cdtrack.task_results t ON t.cell_id = m.cell_id
    WINDOW site AS (PARTITION BY m.series_id, layer, method, seed, is_transfer)
), concepts AS (
    SELECT model, task, 'concepts', site, layer, head, method, seed, series_id, checkpoint, checkpoint_rank, step, cell_id, is_final,
           sign, 0, sign * recovered, sign * recovered - 1.96 * recovered_error, sign * recovered + 1.96 * recovered_error,
           {{ signed("recovered_resamples") }}, small,
           CASE WHEN largest_effect >= small AND most_recovered < greatest(small, largest_effect / 2)
                THEN 'No mask keeps enough of what the site does. Try more concepts, smaller penalties or another method.' END, NULL::integer
    FROM masks WHERE NOT is_transfer
), each_control AS (
    -- With its best penalty.
    SELECT DISTINCT ON (series_id, layer, method, seed, untrained_seed)
           series_id, layer, method, seed, untrained_seed, recovered_resamples, c.faithfulness,
           sign * (t.logit_diff - coalesce(logit_diff_closed, logit_diff_ablated)) AS recovered,
           bool_and(is_done) OVER (PARTITION BY series_id, layer, method, seed) AS are_done
    FROM cdtrack.transfer_controls c
    JOIN (SELECT DISTINCT series_id, layer, method, seed, sign FROM masks WHERE is_transfer) AS sites USING (series_id, layer, method, seed)
    LEFT JOIN cdtrack.task_results t ON t.cell_id = c.cell_id AND is_done
    WHERE c.study = study_name
    ORDER BY series_id, layer, method, seed, untrained_seed, recovered DESC NULLS LAST
), controls AS MATERIALIZED (
    -- The best of them is the level to beat, and their spread is added to the noise of the rows.
    SELECT DISTINCT ON (series_id, layer, method, seed)
           series_id, layer, method, seed, are_done, faithfulness, greatest(recovered, 0) AS level,
           CASE WHEN recovered > 0 THEN recovered_resamples END AS level_resamples,
           array_agg(greatest(recovered, 0)) OVER site AS levels, avg(greatest(recovered, 0)) OVER site AS mean_level
    FROM each_control
    WINDOW site AS (PARTITION BY series_id, layer, method, seed)
    ORDER BY series_id, layer, method, seed, recovered DESC NULLS LAST
), transfer AS (
    SELECT model, task, 'transfer', site, layer, head, method, seed, series_id, checkpoint, checkpoint_rank, step, cell_id,
           is_final AND are_done IS NOT false, sign, level, gain, gain - 1.96 * error, gain + 1.96 * error, resamples,
           greatest(small, largest_effect / 10),
           CASE WHEN largest_effect < small THEN NULL
                WHEN level IS NULL THEN 'There is no control from untrained weights. That needs two checkpoints, and controls = 3 in the study''s file.'
                WHEN level >= 0.8 * largest_effect THEN format(
                    'Concepts of untrained weights already keep %s, so transfer cannot tell when they formed.', cdtrack.percent(level / largest_effect))
                WHEN most_recovered < largest_effect / 2
                THEN 'No mask keeps enough of what the site does. Try more concepts, smaller penalties or another method.' END, NULL::integer
    FROM masks LEFT JOIN controls USING (series_id, layer, method, seed),
    LATERAL (
        SELECT sign * recovered - coalesce(level, 0) AS gain,
               CASE WHEN recovered_resamples IS NOT NULL THEN ARRAY(
                   SELECT (sign * (value - coalesce(of_control, 0))
                           - coalesce(levels[1 + place % cardinality(levels)] - mean_level, 0))::real
                   -- A subscript would fetch the whole stored array again for each element.
                   FROM (SELECT unnest(recovered_resamples) AS value, unnest(level_resamples) AS of_control,
                                generate_subscripts(recovered_resamples, 1) AS place) AS drawn
               ) END AS resamples
        OFFSET 0
    ) AS gained,
    LATERAL (SELECT coalesce(cdtrack.standard_error(resamples), sqrt(2) * recovered_error) AS error OFFSET 0) AS spread
    WHERE is_transfer
)
TABLE behaviour UNION ALL TABLE components UNION ALL TABLE concepts UNION ALL TABLE transfer
$$;

COMMENT ON FUNCTION cdtrack.measure_points IS 'timeline_points without the components'' resamples, which are nearly all of its bytes. A component that has some gets its component_position instead, by which to find them in circuit_components.';
