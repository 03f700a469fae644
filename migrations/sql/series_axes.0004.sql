-- Not `k`, which some views have: a second would make it ambiguous in users' joins.
CREATE VIEW cdtrack.series_axes AS
SELECT s.id AS series_id, s.condition_id, c.task, c.site, c.positions, b.k AS series_k, s.dtype
FROM cdtrack.series s
-- LEFT, here and in the views that show these columns, so that the planner drops the joins that a query does not use.
LEFT JOIN cdtrack.conditions c ON c.id = s.condition_id
LEFT JOIN cdtrack.budgets b ON b.id = s.budget_id;

COMMENT ON VIEW cdtrack.series_axes IS 'A row per series: a model of a study, with one choice of task, site, positions, K and dtype.';
COMMENT ON COLUMN cdtrack.series_axes.series_id IS 'The series: a model with one choice of task, site, positions, K and dtype.';
COMMENT ON COLUMN cdtrack.series_axes.condition_id IS 'The condition: the choice of task, site and positions within which models are pooled.';
COMMENT ON COLUMN cdtrack.series_axes.task IS 'The behaviour that is measured; NULL for plain text.';
COMMENT ON COLUMN cdtrack.series_axes.site IS 'The part of the block that is decomposed.';
COMMENT ON COLUMN cdtrack.series_axes.positions IS 'The tokens at which it is replaced.';
COMMENT ON COLUMN cdtrack.series_axes.series_k IS 'K, the number of concepts; NULL until it is measured, and in a row that pools models with a K each.';
COMMENT ON COLUMN cdtrack.series_axes.dtype IS 'The type in which the model''s weights are held.';
