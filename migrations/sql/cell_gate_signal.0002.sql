CREATE VIEW cdtrack.cell_gate_signal AS
SELECT c.study, c.cell_id, c.model, c.checkpoint, c.layer, c.method, c.objective, c.penalty, c.seed,
       c.checkpoint_rank, c.layer_rank, c.k, sums.selected,
       cdtrack.ratio(kept_tau, all_tau) AS tau_retention,
       cdtrack.ratio(kept_tau * c.k, all_tau * sums.selected) AS tau_enrichment,
       -- greatest: summed in another order, the best can round to just below the kept.
       cdtrack.ratio(kept_tau, greatest(best_tau, kept_tau)) AS tau_capture,
       cdtrack.ratio(kept_omega, all_omega) AS omega_retention,
       cdtrack.ratio(kept_omega * c.k, all_omega * sums.selected) AS omega_enrichment,
       cdtrack.ratio(kept_omega, greatest(best_omega, kept_omega)) AS omega_capture,
       1::bigint AS n
FROM cdtrack.cell_results c,
     -- LATERAL reads each cell's concepts by index, so no other study's are touched.
     LATERAL (
         SELECT count(*) FILTER (WHERE gate > 0.5)::int AS selected,
                sum(tau) FILTER (WHERE gate > 0.5) AS kept_tau,
                sum(tau) AS all_tau,
                array_agg(tau ORDER BY tau DESC) AS taus,
                sum(omega) FILTER (WHERE gate > 0.5) AS kept_omega,
                sum(omega) AS all_omega,
                array_agg(omega ORDER BY omega DESC) AS omegas
         FROM cdtrack.concept_scores
         WHERE cell_id = c.cell_id
     ) AS sums,
     LATERAL (
         SELECT sum(tau) AS best_tau, sum(omega) AS best_omega
         FROM (SELECT unnest(taus[:selected]) AS tau, unnest(omegas[:selected]) AS omega) AS largest
     ) AS best;

COMMENT ON VIEW cdtrack.cell_gate_signal IS 'A row per finished cell: how much of τ and ω its selected concepts hold. The shares are NULL for an empty mask, and for a score that is zero throughout.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.cell_id IS 'The cell. Studies that overlap share it.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.checkpoint IS 'The checkpoint''s label in this study; for transfer, the source.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.objective IS 'What the mask was fitted to preserve.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.k IS 'The number of concepts.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.selected IS 'Concepts whose gate is above 0.5.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.tau_retention IS 'The selected concepts'' share of the sum of τ.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.tau_enrichment IS 'tau_retention over hard occupancy: 1 is what a random mask gets.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.tau_capture IS 'The selected concepts'' sum of τ, over that of the equally many largest.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.omega_retention IS 'The selected concepts'' share of the sum of ω.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.omega_enrichment IS 'omega_retention over hard occupancy: 1 is what a random mask gets.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.omega_capture IS 'The selected concepts'' sum of ω, over that of the equally many largest.';
COMMENT ON COLUMN cdtrack.cell_gate_signal.n IS 'Cells: always 1.';
