{% from "timeline/measure_points.sql" import component_resamples %}
CREATE OR REPLACE FUNCTION cdtrack.timeline_points(study text, min_accuracy double precision)
RETURNS TABLE (
    model text, task text, what text, site text, layer integer, head integer, method text, seed integer, series_id bigint,
    checkpoint text, checkpoint_rank integer, step bigint, cell_id bigint, is_final boolean,
    sign integer, untrained double precision, gain double precision, gain_low double precision, gain_high double precision,
    resamples real[], small double precision, doubt text
) LANGUAGE sql STABLE SET jit = off AS $$
SELECT model, task, what, site, layer, head, method, seed, series_id, checkpoint, checkpoint_rank, step, cell_id, is_final,
       sign, untrained, gain, gain_low, gain_high, coalesce(resamples, {{ component_resamples("points") }}), small, doubt
FROM cdtrack.measure_points(study, min_accuracy) AS points
$$;

COMMENT ON FUNCTION cdtrack.timeline_points IS 'The curves that timeline judges: a row per thing and checkpoint. gain, with its 95% interval and its resamples, is the distance above the untrained level: of accuracy, or in nats, times sign. A rise under small is none. doubt says why no verdict can be given.';
