-- A function, so that each cell's concepts are read by index. As a subquery its cost is overestimated,
-- and PostgreSQL spends longer compiling the plan than running it.
CREATE OR REPLACE FUNCTION cdtrack.gate_sums(
    cell_id bigint, OUT selected integer,
    OUT all_tau double precision, OUT kept_tau double precision, OUT best_tau double precision,
    OUT all_omega double precision, OUT kept_omega double precision, OUT best_omega double precision
) LANGUAGE sql STABLE STRICT PARALLEL SAFE AS $$
    SELECT selected,
           all_tau, kept_tau, (SELECT sum(tau) FROM (SELECT unnest(taus[:selected]) AS tau) AS best),
           all_omega, kept_omega, (SELECT sum(omega) FROM (SELECT unnest(omegas[:selected]) AS omega) AS best)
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
          -- Of a sparse dictionary, the live concepts: the others' gates are 0.
          AND (gate > 0 OR (SELECT concept_rows IS NULL FROM cdtrack.results r WHERE r.cell_id = gate_sums.cell_id))
    ) AS sums
$$;

COMMENT ON FUNCTION cdtrack.gate_sums IS 'The sums of a cell''s τ and ω: over all concepts, over the selected ones (kept), and over the equally many largest (best).';
