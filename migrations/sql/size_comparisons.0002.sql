CREATE VIEW cdtrack.size_comparisons AS
WITH matched AS (
    -- Arrays, since a self-join on eight columns is planned badly and can take quadratic time.
    SELECT study, penalty, family,
           array_agg(model) AS models, array_agg(parameters) AS sizes, array_agg(kl) AS kls
    FROM cdtrack.cell_results
    WHERE family IS NOT NULL
    GROUP BY study, penalty, family, checkpoint_rank, layer_rank, method, objective, seed
)
SELECT study, penalty, family, larger.model AS larger, smaller.model AS smaller,
       avg((larger.kl < smaller.kl)::int::float8) AS rate,
       avg((larger.kl = smaller.kl)::int::float8) AS tie,
       count(*) AS n
FROM matched,
     unnest(models, sizes, kls) AS larger (model, parameters, kl),
     unnest(models, sizes, kls) AS smaller (model, parameters, kl)
WHERE larger.parameters > smaller.parameters
GROUP BY study, penalty, family, larger.model, smaller.model;

COMMENT ON VIEW cdtrack.size_comparisons IS 'A row per two models of a family that differ in size: how often the larger has the lower KL, in cells matched by checkpoint rank and layer rank.';
COMMENT ON COLUMN cdtrack.size_comparisons.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.size_comparisons.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.size_comparisons.family IS 'The study''s name for a group of model sizes.';
COMMENT ON COLUMN cdtrack.size_comparisons.larger IS 'The model with more parameters.';
COMMENT ON COLUMN cdtrack.size_comparisons.smaller IS 'The model with fewer.';
COMMENT ON COLUMN cdtrack.size_comparisons.rate IS 'Share of pairs where the larger model''s kl is strictly lower.';
COMMENT ON COLUMN cdtrack.size_comparisons.tie IS 'Share of pairs with equal kl.';
COMMENT ON COLUMN cdtrack.size_comparisons.n IS 'Matched pairs of cells.';
