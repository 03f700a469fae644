CREATE VIEW cdtrack.method_dominance AS
WITH matched AS (
    -- Arrays, since a self-join on seven columns is planned badly and can take quadratic time.
    SELECT study, penalty, objective,
           array_agg(method) AS methods, array_agg(soft_occupancy) AS occupancies, array_agg(kl) AS kls
    FROM cdtrack.cell_results
    GROUP BY study, penalty, objective, model, checkpoint, layer, seed
)
SELECT study, penalty, objective, this.method,
       avg((this.occupancy <= other.occupancy AND this.kl <= other.kl
            AND (this.occupancy < other.occupancy OR this.kl < other.kl))::int::float8) AS rate,
       count(*) AS n
FROM matched,
     unnest(methods, occupancies, kls) AS this (method, occupancy, kl),
     unnest(methods, occupancies, kls) AS other (method, occupancy, kl)
WHERE this.method <> other.method
GROUP BY study, penalty, objective, this.method;

COMMENT ON VIEW cdtrack.method_dominance IS 'A row per objective and method: how often it beats another method in soft occupancy and KL together. Needs two methods.';
COMMENT ON COLUMN cdtrack.method_dominance.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.method_dominance.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.method_dominance.objective IS 'What the mask was fitted to preserve.';
COMMENT ON COLUMN cdtrack.method_dominance.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.method_dominance.rate IS 'Share of pairs where this method is no worse in both, and better in one.';
COMMENT ON COLUMN cdtrack.method_dominance.n IS 'Matched pairs of a cell of this method and one of another.';
