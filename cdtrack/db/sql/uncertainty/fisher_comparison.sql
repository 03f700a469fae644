CREATE OR REPLACE VIEW cdtrack.fisher_comparison AS
WITH paired AS (
    -- Grouped, since a join of two estimated sets of rows may be planned as a nested loop.
    SELECT study, model, checkpoint, layer, method, penalty, seed, checkpoint_rank, layer_rank,
           min(cell_id) FILTER (WHERE objective = 'fisher') AS cell_id,
           min(kl_mean) FILTER (WHERE objective = 'fisher') AS kl_mean,
           min(compared_occupancy) FILTER (WHERE objective = 'fisher') AS occupancy,
           min(kl) FILTER (WHERE objective = 'fisher') AS kl,
           min(kl_quadratic) FILTER (WHERE objective = 'fisher') AS kl_quadratic,
           min(kl_recovered) FILTER (WHERE objective = 'fisher') AS kl_recovered,
           bool_and(cdtrack.is_local(kl, kl_quadratic)) FILTER (WHERE objective = 'fisher') AS is_local,
           min(compared_occupancy) FILTER (WHERE objective = 'downstream') AS downstream_occupancy,
           min(kl) FILTER (WHERE objective = 'downstream') AS downstream_kl,
           min(kl_recovered) FILTER (WHERE objective = 'downstream') AS downstream_kl_recovered,
           cdtrack.ratio(
               min(kl + penalty * k * soft_occupancy) FILTER (WHERE objective = 'fisher'),
               min(kl + penalty * k * soft_occupancy) FILTER (WHERE objective = 'downstream')
           ) - 1 AS excess,
           series_id,
           bool_or(refining_steps > 0) FILTER (WHERE objective = 'fisher') IS true AS is_refined
    FROM cdtrack.cell_results
    WHERE objective IN ('fisher', 'downstream') AND kl IS NOT NULL
    GROUP BY study, model, series_id, checkpoint_rank, checkpoint, layer, layer_rank, method, penalty, seed
    HAVING bool_or(objective = 'fisher')
)
SELECT study, model, checkpoint, layer, method, penalty, seed, checkpoint_rank, layer_rank, cell_id, kl_mean, occupancy, kl,
       kl_quadratic, kl_recovered, is_local, downstream_occupancy, downstream_kl, downstream_kl_recovered, excess,
       series_id, {{ series_axes }}, is_refined
FROM paired LEFT JOIN cdtrack.series_axes axes USING (series_id);

COMMENT ON VIEW cdtrack.fisher_comparison IS 'A row per finished cell of the objective fisher, beside the downstream cell of the same dictionary and penalty.';
COMMENT ON COLUMN cdtrack.fisher_comparison.cell_id IS 'The fisher cell.';
COMMENT ON COLUMN cdtrack.fisher_comparison.kl_mean IS 'The site''s whole effect, as in cell_results.';
COMMENT ON COLUMN cdtrack.fisher_comparison.occupancy IS 'Its compared_occupancy.';
COMMENT ON COLUMN cdtrack.fisher_comparison.kl IS 'Its measured KL.';
COMMENT ON COLUMN cdtrack.fisher_comparison.kl_quadratic IS 'The second-order estimate of that.';
COMMENT ON COLUMN cdtrack.fisher_comparison.kl_recovered IS 'The share of the site''s effect that it preserves.';
COMMENT ON COLUMN cdtrack.fisher_comparison.is_local IS 'Whether kl_quadratic is within a factor of 1.25 of kl, on test.';
COMMENT ON COLUMN cdtrack.fisher_comparison.downstream_occupancy IS 'The downstream cell''s; NULL without one.';
COMMENT ON COLUMN cdtrack.fisher_comparison.downstream_kl IS 'The downstream cell''s.';
COMMENT ON COLUMN cdtrack.fisher_comparison.downstream_kl_recovered IS 'The downstream cell''s.';
COMMENT ON COLUMN cdtrack.fisher_comparison.excess IS 'By what share kl + λ Σ z on test lies above the downstream cell''s. 0 is as good.';
COMMENT ON COLUMN cdtrack.fisher_comparison.is_refined IS 'Whether the approximation failed on calibration, so that the mask was refined on the real KL.';
