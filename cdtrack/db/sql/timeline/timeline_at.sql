{% from "timeline/measure_points.sql" import component_resamples %}
{% set thing = "model, task, what, site, layer, head, method, seed, series_id" %}
CREATE OR REPLACE FUNCTION cdtrack.timeline_at(study text, min_accuracy double precision)
RETURNS TABLE (
    model text, task text, what text, site text, layer integer, head integer, verdict text,
    step bigint, step_low bigint, step_high bigint, precedes_behaviour boolean, reason text,
    checkpoint text, checkpoint_low text, checkpoint_high text, checkpoint_rank integer, previous_checkpoint text,
    checkpoints integer, sign integer, untrained double precision, rise double precision, peak_checkpoint text, peak_step bigint,
    dip double precision, dip_checkpoint text, dip_step bigint, method text, seed integer, series_id bigint, cell_id bigint
) LANGUAGE sql STABLE SET jit = off AS $$
WITH points AS MATERIALIZED (
    SELECT *, dense_rank() OVER (ORDER BY {{ thing }}) AS thing,
           row_number() OVER (own ORDER BY checkpoint_rank) AS place, max(gain) OVER own AS peak,
           -- Each of the four kinds of thing gets a quarter of the 5%, for claims in one direction.
           cdtrack.critical_z(2 * count(*) OVER family) / 1.96 AS stretch,
           min(checkpoint_rank) OVER own = min(checkpoint_rank) OVER (PARTITION BY model, task) AS has_first,
           max(checkpoint_rank) OVER own = max(checkpoint_rank) OVER family AS has_last
    FROM cdtrack.measure_points(study, min_accuracy)
    WINDOW own AS (PARTITION BY {{ thing }}), family AS (PARTITION BY model, task, what)
), curves AS (
    SELECT thing, {{ thing }}, count(*)::integer AS checkpoints, bool_and(is_final) AS is_final,
           min(doubt) AS doubt, min(sign) AS sign, max(untrained) AS untrained, max(peak) AS peak, max(small) AS small,
           bool_and(has_first) AS has_first, bool_and(has_last) AS has_last, bool_and(resamples IS NOT NULL OR component_position IS NOT NULL) AS has_resamples,
           array_agg(resamples ORDER BY place) FILTER (WHERE resamples IS NOT NULL) AS gains,
           array_agg(cell_id ORDER BY place) AS cell_ids, array_agg(component_position ORDER BY place) AS component_positions,
           array_agg(checkpoint ORDER BY place) AS labels, array_agg(step ORDER BY place) AS steps,
           array_agg(checkpoint_rank ORDER BY place) AS ranks,
           -- The one rule. Places count from 1, so a thing that is under half in the end "forms" one beyond the last.
           coalesce(max(place) FILTER (WHERE gain < peak / 2), 0) + 1 AS forms_at,
           max(place) FILTER (WHERE gain >= peak / 2) + 1 AS lost_at,
           min(place) FILTER (WHERE gain = peak) AS peak_at,
           coalesce(bool_or(gain >= small - 1e-12 AND gain > stretch * (gain - gain_low)), false) AS rises,
           bool_and(coalesce(gain_high < small AND (what IN ('behaviour', 'transfer') OR gain_low > -small), false)) AS stays_small,
           (array_agg(gain ORDER BY place DESC))[1] AS last_gain,
           (array_agg(stretch * (gain_high - gain) ORDER BY place DESC))[1] AS last_margin,
           (array_agg(stretch * (gain - gain_low) ORDER BY gain DESC))[1] AS peak_margin,
           (array_agg(place ORDER BY gain) FILTER (WHERE is_dip))[1] AS dip_at, min(gain) FILTER (WHERE is_dip) AS dip
    FROM points, LATERAL (SELECT what = 'behaviour' AND gain <= -0.1 AND gain + stretch * (gain_high - gain) < 0 AS is_dip) AS below_chance
    GROUP BY thing, {{ thing }}
), judged AS MATERIALIZED (
    SELECT curves.*, outcome[1] AS verdict, outcome[2] AS reason
    FROM curves
    LEFT JOIN cdtrack.empty_circuits(study, min_accuracy) AS empty USING (model, task)
    CROSS JOIN LATERAL (SELECT CASE
        WHEN NOT is_final THEN ARRAY['incomplete', 'Some of its cells are not done, or are retracted.']
        WHEN what <> 'behaviour' AND is_enough THEN ARRAY['absent', 'The embeddings are enough.']
        WHEN doubt IS NOT NULL AND NOT (what = 'behaviour' AND stays_small) THEN ARRAY['unsure', doubt]
        WHEN NOT has_last THEN ARRAY['unsure', 'It was not measured at the last checkpoint.']
        WHEN stays_small THEN ARRAY['absent', NULL]
        WHEN NOT rises THEN ARRAY['unsure', 'Its rise is neither clear nor shown to be small. More groups of rows would settle it.']
        WHEN forms_at = 1 AND NOT has_first THEN ARRAY['unsure', 'It was not measured at the first checkpoint.']
        WHEN forms_at = 1 THEN ARRAY['from_start', NULL]
        WHEN forms_at <= checkpoints THEN ARRAY['forms', NULL]
        WHEN last_gain + sqrt(last_margin ^ 2 + (peak_margin / 2) ^ 2) < peak / 2 THEN ARRAY['lost', NULL]
        ELSE ARRAY['unsure', 'It ends under half of its peak, but not clearly so. More groups of rows, or later checkpoints, would settle it.']
    END AS outcome) AS decided
), resampled AS MATERIALIZED (
    -- A resample draws the same groups at every checkpoint.
    SELECT judged.*, CASE WHEN verdict = 'lost' THEN drawn.lost_at ELSE drawn.forms_at END AS places,
           max(drawn.begins_at_rank) FILTER (WHERE what = 'behaviour' AND verdict <> 'lost') OVER (PARTITION BY model, task) AS behaviour_begins
    FROM judged, cdtrack.resampled_rises(
        CASE WHEN verdict IN ('forms', 'from_start', 'lost') AND has_resamples AND checkpoints > 1 THEN coalesce(gains, ARRAY(
            SELECT {{ component_resamples("points") }}
            FROM (SELECT unnest(cell_ids) AS cell_id, unnest(component_positions) AS component_position) AS points
        )) END, ranks) AS drawn
), bounded AS (
    SELECT *, (SELECT percentile_disc(ARRAY[0.025, 0.975]) WITHIN GROUP (ORDER BY place) FROM unnest(places) AS place) AS ends,
           CASE WHEN what = 'transfer' AND verdict <> 'lost' AND places IS NOT NULL AND behaviour_begins IS NOT NULL THEN (
               SELECT avg(coalesce(ranks[place] < begins, false)::integer) FROM unnest(places, behaviour_begins) AS paired (place, begins)
           ) END AS share
    FROM resampled OFFSET 0
)
SELECT model, task, what, site, layer, head, verdict, steps[at], steps[low], steps[high],
       CASE WHEN share >= 1 - 0.05 / greatest(count(share) OVER (PARTITION BY model, task), 1) THEN true WHEN share <= 0.05 THEN false END, reason,
       labels[at], labels[low], labels[high], ranks[at], labels[at - 1],
       checkpoints, sign, untrained, peak, labels[peak_at], steps[peak_at], untrained + dip, labels[dip_at], steps[dip_at],
       method, seed, series_id, cell_ids[checkpoints]
FROM bounded,
LATERAL (
    SELECT CASE WHEN checkpoints = 1 THEN NULL WHEN verdict = 'lost' THEN lost_at WHEN verdict IN ('forms', 'from_start') THEN forms_at END AS at
) AS estimate,
LATERAL (
    SELECT CASE WHEN ends IS NOT NULL THEN least(ends[1], at) - 1 END AS low, CASE WHEN ends IS NOT NULL THEN greatest(ends[2], at) END AS high
) AS bounds
ORDER BY model, task, array_position(ARRAY['behaviour', 'component', 'concepts', 'transfer'], what), layer, site, head, series_id, method, seed
$$;

COMMENT ON FUNCTION cdtrack.timeline_at IS 'timeline with a min_accuracy of your own.';
