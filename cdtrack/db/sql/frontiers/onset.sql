{% from "frontiers/best_masks.sql" import best_masks %}
CREATE OR REPLACE FUNCTION cdtrack.onset(study text, objective text, min_recovered double precision, max_occupancy double precision)
RETURNS TABLE (
    model text, layer integer, method text, seed integer, layer_rank integer, verdict text,
    checkpoint text, checkpoint_rank integer, step bigint, previous_checkpoint text, previous_step bigint,
    cell_id bigint, penalty double precision, soft_occupancy double precision,
    kl_recovered double precision, kl_recovered_low double precision, kl_recovered_high double precision,
    kl_mean double precision, ceiling double precision, weak_site boolean,
    series_id bigint, {{ series_types }}, compared_occupancy double precision
) LANGUAGE sql STABLE SET jit = off AS $$
SELECT cdtrack.require_share('min_recovered', min_recovered);
SELECT cdtrack.require_objective(study, objective), cdtrack.require_share('max_occupancy', max_occupancy);

WITH controls AS (
    SELECT series_id, layer, method, seed, bool_and(is_done) AS has_controls, greatest(max(kl_recovered), 0) AS control
    FROM cdtrack.transfer_controls c WHERE c.study = onset.study AND onset.objective = 'transfer'
    GROUP BY series_id, layer, method, seed
), points AS (
    SELECT *,
           bool_and(coalesce(kl_recovered >= needed, false)) OVER backwards AS holds_from_here,
           row_number() OVER backwards = 1 AS is_last,
           first_value(kl_recovered_low) OVER backwards AS last_low, first_value(kl_recovered_high) OVER backwards AS last_high,
           lead(checkpoint) OVER backwards AS previous_checkpoint,
           lead(step) OVER backwards AS previous_step,
           lead(finished, 1, true) OVER backwards AS previous_finished,
           lead(kl_recovered >= needed) OVER backwards IS TRUE AS previous_holds
    FROM ({{ best_masks("onset") }}) AS masks
    LEFT JOIN controls USING (series_id, layer, method, seed),
    -- Transfer must recover that share of what untrained weights leave.
    LATERAL (SELECT coalesce(control, 0) + min_recovered * (1 - coalesce(control, 0)) AS needed) AS bar
    WINDOW backwards AS (PARTITION BY layer_rank, seed, series_id, method ORDER BY checkpoint_rank DESC)
), judged AS (
    -- One point of each trajectory: the start of its closing good stretch or, without one, its last.
    SELECT *, CASE WHEN NOT CASE WHEN holds_from_here THEN previous_finished ELSE finished END OR NOT has_controls THEN 'incomplete'
                   WHEN ceiling IS NULL AND NOT holds_from_here THEN 'no_effect'
                   WHEN control >= 0.8 OR last_low < needed AND last_high >= needed THEN 'unsure'
                   WHEN holds_from_here THEN CASE WHEN onset.objective = 'transfer' AND has_controls IS NULL THEN 'unsure' ELSE 'onset' END
                   WHEN ceiling < needed THEN 'dictionary_limited'
                   ELSE 'never'
              END AS verdict
    FROM points
    WHERE CASE WHEN holds_from_here THEN NOT previous_holds ELSE is_last END
), stats AS (
    SELECT model, layer, method, seed, layer_rank, verdict, start.*,
           cell_id, penalty, soft_occupancy, kl_recovered, kl_recovered_low, kl_recovered_high, kl_mean, ceiling, weak_site,
           series_id, {{ series_axes }}, compared_occupancy
    FROM judged LEFT JOIN cdtrack.series_axes axes USING (series_id)
    LEFT JOIN LATERAL (
        SELECT checkpoint, checkpoint_rank, step, previous_checkpoint, previous_step WHERE verdict = 'onset'
    ) AS start ON true
)
SELECT * FROM stats
ORDER BY model, series_id, layer, method, seed
$$;

COMMENT ON FUNCTION cdtrack.onset IS 'A row per model, layer, method and seed. verdict is onset if, from checkpoint to the last, the mask of best_masks always keeps min_recovered on test; previous_checkpoint, NULL at the first, is the other end of the interval. If the last checkpoint misses, it is no_effect where its site has none, dictionary_limited where its ceiling (all gates open) misses too, else never. Transfer must keep that share of what its best control in transfer_controls leaves. The verdict is unsure if the last checkpoint''s interval holds the threshold, or if transfer has no control, or one that reaches 0.8. It is incomplete while an unfinished cell could change the answer. The figures are from the start of the closing good stretch, or else from the last checkpoint.';
