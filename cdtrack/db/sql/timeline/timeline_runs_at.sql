{# The rows of timeline_runs, for a function of `study`. `things` has the rows of timeline, and `roles` those of head_roles.
   A macro, so that findings_at need not judge the timeline a second time. #}
{% macro over_runs(things, roles, function) -%}
WITH models AS (
    SELECT model, coalesce(replicate_of, model) AS original, count(*) OVER (PARTITION BY coalesce(replicate_of, model)) AS runs
    FROM cdtrack.study_models WHERE study_id = (SELECT id FROM cdtrack.studies WHERE name = {{ function }}.study)
), matched AS (
    -- Each run counts once: with its first seed, and at all positions or with the larger K if it has a choice.
    SELECT DISTINCT ON (model, task, what, t.site, layer, role, method)
           original, runs, task, what, t.site, layer, role, method, verdict, step, step_low, step_high
    FROM {{ things }} t
    JOIN models USING (model)
    LEFT JOIN (SELECT * FROM {{ roles }} r WHERE r.study = {{ function }}.study AND is_best) AS best USING (model, task, layer, head)
    LEFT JOIN (SELECT series_id, positions, series_k FROM cdtrack.series_axes) AS axes USING (series_id)
    WHERE head IS NULL OR role IS NOT NULL
    ORDER BY model, task, what, t.site, layer, role, method, seed, positions, series_k DESC
)
SELECT original, task, what, site, layer, role, method, min(runs)::integer,
       count(*) FILTER (WHERE has_formed)::integer,
       -- A run that has no row for it was not looked at there, unless it merely has no head of that role.
       (count(*) FILTER (WHERE verdict IN ('unsure', 'incomplete'))
        + CASE WHEN role IS NULL OR what <> 'component' THEN min(runs) - count(*) ELSE 0 END)::integer,
       min(step) FILTER (WHERE has_formed), percentile_cont(0.5) WITHIN GROUP (ORDER BY step) FILTER (WHERE has_formed),
       max(step) FILTER (WHERE has_formed),
       CASE WHEN count(step_high) FILTER (WHERE has_formed) = min(runs) AND min(runs) > 1
            THEN max(coalesce(step_low, -1)) < min(step_high) END
FROM matched, LATERAL (SELECT verdict IN ('forms', 'from_start') AS has_formed) AS judged
GROUP BY original, task, what, site, layer, role, method
ORDER BY original, task, array_position(ARRAY['behaviour', 'component', 'concepts', 'transfer'], what), layer, site, role, method
{%- endmacro %}
CREATE OR REPLACE FUNCTION cdtrack.timeline_runs_at(study text, min_accuracy double precision)
RETURNS TABLE (
    model text, task text, what text, site text, layer integer, role text, method text, runs integer, forms_in integer, unsure_in integer,
    step_earliest bigint, step_median double precision, step_latest bigint, intervals_overlap boolean
) LANGUAGE sql STABLE SET jit = off AS $$
{{ over_runs("cdtrack.timeline_at(study, min_accuracy)", "cdtrack.head_roles", "timeline_runs_at") }}
$$;

COMMENT ON FUNCTION cdtrack.timeline_runs_at IS 'timeline_runs with a min_accuracy of your own.';
