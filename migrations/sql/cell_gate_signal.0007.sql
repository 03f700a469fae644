CREATE OR REPLACE VIEW cdtrack.cell_gate_signal AS
WITH stats AS (
    SELECT c.study, c.cell_id, c.model, c.checkpoint, c.layer, c.method, c.objective, c.penalty, c.seed,
           c.checkpoint_rank, c.layer_rank, c.k, sums.selected,
           cdtrack.ratio(kept_tau, all_tau) AS tau_retention,
           cdtrack.ratio(kept_tau * c.compared_k, all_tau * sums.selected) AS tau_enrichment,
           -- greatest: summed in another order, the best can round to just below the kept.
           cdtrack.ratio(kept_tau, greatest(best_tau, kept_tau)) AS tau_capture,
           cdtrack.ratio(kept_omega, all_omega) AS omega_retention,
           cdtrack.ratio(kept_omega * c.compared_k, all_omega * sums.selected) AS omega_enrichment,
           cdtrack.ratio(kept_omega, greatest(best_omega, kept_omega)) AS omega_capture,
           1::bigint AS n, c.series_id
    FROM cdtrack.cell_results c, cdtrack.gate_sums(c.cell_id) AS sums
)
SELECT stats.*, {{ series_axes }} FROM stats LEFT JOIN cdtrack.series_axes axes USING (series_id);
