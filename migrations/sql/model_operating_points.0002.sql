CREATE VIEW cdtrack.model_operating_points AS
SELECT study, penalty, objective, model,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY soft_occupancy) AS soft_occupancy,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY hard_occupancy) AS hard_occupancy,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY kl) AS kl,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY relative_kl) AS relative_kl,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY nmse) AS nmse,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY delta_ce) AS delta_ce,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY accuracy_damage) AS accuracy_damage,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_recovered) AS kl_recovered,
       count(*) AS n
FROM cdtrack.cell_results
GROUP BY study, penalty, objective, model;

COMMENT ON VIEW cdtrack.model_operating_points IS 'A row per objective and model: the medians of its finished cells.';
COMMENT ON COLUMN cdtrack.model_operating_points.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.model_operating_points.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.model_operating_points.objective IS 'What the mask was fitted to preserve.';
COMMENT ON COLUMN cdtrack.model_operating_points.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.model_operating_points.soft_occupancy IS 'Median soft_occupancy.';
COMMENT ON COLUMN cdtrack.model_operating_points.hard_occupancy IS 'Median hard_occupancy.';
COMMENT ON COLUMN cdtrack.model_operating_points.kl IS 'Median kl.';
COMMENT ON COLUMN cdtrack.model_operating_points.relative_kl IS 'Median relative_kl, over the cells where it is defined.';
COMMENT ON COLUMN cdtrack.model_operating_points.nmse IS 'Median nmse.';
COMMENT ON COLUMN cdtrack.model_operating_points.delta_ce IS 'Median delta_ce.';
COMMENT ON COLUMN cdtrack.model_operating_points.accuracy_damage IS 'Median accuracy_damage.';
COMMENT ON COLUMN cdtrack.model_operating_points.kl_recovered IS 'Median kl_recovered, over the cells where it is defined.';
COMMENT ON COLUMN cdtrack.model_operating_points.n IS 'Cells.';
