CREATE OR REPLACE VIEW cdtrack.concept_results AS
SELECT s.name AS study, g.cell_id, g.model, g.checkpoint, g.layer, g.method, g.objective, g.penalty, g.seed,
       c.concept, c.gate, c.gate > 0.5 AS selected, c.energy, c.tau, c.omega, g.checkpoint_rank, g.layer_rank,
       g.series_id, {{ series_axes }},
       e.effect, e.effect_low, e.effect_high, e.attribution
FROM cdtrack.studies s
JOIN cdtrack.study_cells g ON g.study_id = s.id
JOIN cdtrack.concept_scores c ON c.cell_id = g.cell_id
LEFT JOIN cdtrack.results r ON r.cell_id = g.cell_id
LEFT JOIN cdtrack.concept_effects e ON (e.dictionary_id, e.concept) = (r.dictionary_id, c.concept)
LEFT JOIN cdtrack.series_axes axes ON axes.series_id = g.series_id;

COMMENT ON VIEW cdtrack.concept_results IS 'A row per study, finished cell and concept.';
COMMENT ON COLUMN cdtrack.concept_results.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.concept_results.cell_id IS 'The cell. Studies that overlap share it.';
COMMENT ON COLUMN cdtrack.concept_results.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.concept_results.checkpoint IS 'The checkpoint''s label in this study; for transfer, the source.';
COMMENT ON COLUMN cdtrack.concept_results.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.concept_results.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.concept_results.objective IS 'What the mask was fitted to preserve.';
COMMENT ON COLUMN cdtrack.concept_results.penalty IS 'The weight λ of the sum of the gates.';
COMMENT ON COLUMN cdtrack.concept_results.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.concept_results.concept IS 'The atom''s number, from 0 by falling train energy.';
COMMENT ON COLUMN cdtrack.concept_results.gate IS 'The soft mask''s value, from 0 to 1.';
COMMENT ON COLUMN cdtrack.concept_results.selected IS 'Whether the gate is above 0.5.';
COMMENT ON COLUMN cdtrack.concept_results.energy IS 'Mean squared code on the test split; for transfer, the source''s.';
COMMENT ON COLUMN cdtrack.concept_results.tau IS 'Mean square of the derivative of the gold label''s cross-entropy by this gate, with all gates open.';
COMMENT ON COLUMN cdtrack.concept_results.omega IS 'Square of the mean of that derivative.';
COMMENT ON COLUMN cdtrack.concept_results.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.concept_results.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.concept_results.effect IS 'With this concept alone at its train mean: for a task the fall in m, for plain text the KL. Measured for the 32 that rank highest, in the dictionary''s own checkpoint, also for transfer.';
COMMENT ON COLUMN cdtrack.concept_results.effect_low IS 'Lower end of the 95% interval, over test groups or documents, of effect; NULL with fewer than 10.';
COMMENT ON COLUMN cdtrack.concept_results.effect_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.concept_results.attribution IS 'Tasks: the first-order estimate of effect.';
