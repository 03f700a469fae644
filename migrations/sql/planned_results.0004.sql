CREATE OR REPLACE VIEW cdtrack.planned_results AS
SELECT s.name AS study, g.cell_id, g.model, g.checkpoint, g.layer, g.method, g.objective, g.penalty, g.seed,
       m.kind AS model_kind, m.replicate_of, g.step, g.checkpoint_rank, g.layer_rank,
       r.soft_occupancy, r.kl, r.kl_se, r.kl_mean, r.kl_recovered, r.nmse, r.delta_ce, r.accuracy_damage,
       r.kl_full, r.calibration_kl_recovered, r.kl_recovered_low, r.kl_recovered_high, r.kl_mean_low, r.k, r.dictionary_id,
       g.series_id, {{ series_axes }},
       r.soft_occupancy AS compared_occupancy, r.k AS compared_k, g.method <> ALL(s.unpooled_methods) AS pooled
FROM cdtrack.studies s
JOIN cdtrack.study_cells g ON g.study_id = s.id
LEFT JOIN cdtrack.results r ON r.cell_id = g.cell_id
LEFT JOIN cdtrack.study_models m ON m.study_id = g.study_id AND m.model = g.model
LEFT JOIN cdtrack.series_axes axes ON axes.series_id = g.series_id;

COMMENT ON VIEW cdtrack.planned_results IS 'A row per study and planned cell, with NULL measures until it is done. A cell that a deleted checkpoint lacks has a row too, with no cell_id. A group of rows is finished where count(kl) = count(*).';
COMMENT ON COLUMN cdtrack.planned_results.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.planned_results.cell_id IS 'The cell. Studies that overlap share it.';
COMMENT ON COLUMN cdtrack.planned_results.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.planned_results.checkpoint IS 'The checkpoint''s label in this study; for transfer, the source.';
COMMENT ON COLUMN cdtrack.planned_results.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.planned_results.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.planned_results.objective IS 'What the mask was fitted to preserve.';
COMMENT ON COLUMN cdtrack.planned_results.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.planned_results.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.planned_results.model_kind IS 'causal or masked.';
COMMENT ON COLUMN cdtrack.planned_results.step IS 'The checkpoint''s training step, where known.';
COMMENT ON COLUMN cdtrack.planned_results.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.planned_results.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.planned_results.replicate_of IS 'The model of which this one is another training run.';
COMMENT ON COLUMN cdtrack.planned_results.soft_occupancy IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_se IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_mean IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_recovered IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.nmse IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.delta_ce IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.accuracy_damage IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_full IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.calibration_kl_recovered IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_recovered_low IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_recovered_high IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.kl_mean_low IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.k IS 'As in cell_results; NULL until the cell is done.';
COMMENT ON COLUMN cdtrack.planned_results.dictionary_id IS 'As in cell_results; NULL until the cell is done.';
