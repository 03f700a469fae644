-- A function, so that each cell's concepts are read by index. As a subquery its cost is overestimated,
-- and PostgreSQL spends longer compiling the plan than running it.
CREATE OR REPLACE FUNCTION cdtrack.gate_sums(
    cell_id bigint, OUT selected integer,
    OUT all_tau double precision, OUT kept_tau double precision, OUT best_tau double precision,
    OUT all_omega double precision, OUT kept_omega double precision, OUT best_omega double precision
) LANGUAGE sql STABLE STRICT PARALLEL SAFE AS $$
    SELECT selected,
           all_tau, kept_tau, (SELECT sum(tau) FROM unnest(taus[:selected]) AS tau),
           all_omega, kept_omega, (SELECT sum(omega) FROM unnest(omegas[:selected]) AS omega)
    FROM (
        SELECT count(*) FILTER (WHERE gate > 0.5)::int AS selected,
               sum(tau) AS all_tau,
               sum(tau) FILTER (WHERE gate > 0.5) AS kept_tau,
               array_agg(tau ORDER BY tau DESC) AS taus,
               sum(omega) AS all_omega,
               sum(omega) FILTER (WHERE gate > 0.5) AS kept_omega,
               array_agg(omega ORDER BY omega DESC) AS omegas
        FROM cdtrack.concept_scores c
        WHERE c.cell_id = gate_sums.cell_id
    ) AS sums
$$;

COMMENT ON FUNCTION cdtrack.gate_sums IS 'The sums of a cell''s τ and ω: over all concepts, over the selected ones (kept), and over the equally many largest (best).';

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
           1::bigint AS n, c.series_id, c.pooled
    FROM cdtrack.cell_results c, cdtrack.gate_sums(c.cell_id) AS sums
)
SELECT stats.*, {{ series_axes }} FROM stats LEFT JOIN cdtrack.series_axes axes USING (series_id);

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
COMMENT ON COLUMN cdtrack.cell_gate_signal.pooled IS 'As in cell_results.';
