CREATE OR REPLACE VIEW cdtrack.frontiers AS
WITH points AS (
    SELECT *,
           min(kl) OVER (curve ORDER BY soft_occupancy, kl GROUPS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS best_before,
           count(*) OVER curve AS planned,
           count(kl) OVER curve AS n
    FROM cdtrack.planned_results
    WINDOW curve AS (PARTITION BY checkpoint_rank, layer_rank, seed, series_id, method, objective, model, study, checkpoint, layer)
), stats AS (
    SELECT study, cell_id, model, checkpoint, layer, method, objective, penalty, seed, checkpoint_rank, layer_rank,
           soft_occupancy, kl, kl_recovered, kl_mean,
           cdtrack.recovered(kl_full, kl_mean) AS ceiling,
           cdtrack.is_weak(kl_mean, kl_mean_low) AS weak_site,
           coalesce(kl < best_before, true) AS efficient,
           planned, n, series_id, compared_occupancy
    FROM points
    WHERE kl IS NOT NULL
)
SELECT study, cell_id, model, checkpoint, layer, method, objective, penalty, seed, checkpoint_rank, layer_rank,
       soft_occupancy, kl, kl_recovered, kl_mean, ceiling, weak_site, efficient, planned, n, series_id, {{ series_axes }}, compared_occupancy
FROM stats LEFT JOIN cdtrack.series_axes axes USING (series_id);

COMMENT ON COLUMN cdtrack.frontiers.compared_occupancy IS 'As in cell_results.';
