CREATE VIEW cdtrack.sign_agreement AS
WITH models AS (
    SELECT study, penalty, objective,
           avg((sign(delta_ce) = sign(accuracy_damage))::int::float8) AS rate,
           count(*) AS n
    FROM cdtrack.cell_results
    GROUP BY study, penalty, objective, model
)
SELECT study, penalty, objective, avg(rate) AS rate, count(*) AS models, sum(n)::bigint AS n
FROM models
GROUP BY study, penalty, objective;

COMMENT ON VIEW cdtrack.sign_agreement IS 'A row per objective: how often cross-entropy and accuracy move the same way.';
COMMENT ON COLUMN cdtrack.sign_agreement.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.sign_agreement.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.sign_agreement.objective IS 'What the mask was fitted to preserve.';
COMMENT ON COLUMN cdtrack.sign_agreement.rate IS 'Share of a model''s cells where delta_ce and accuracy_damage have the same sign, zero being its own; mean over models.';
COMMENT ON COLUMN cdtrack.sign_agreement.models IS 'Models that have a finished cell.';
COMMENT ON COLUMN cdtrack.sign_agreement.n IS 'Cells.';
