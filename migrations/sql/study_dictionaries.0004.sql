CREATE OR REPLACE VIEW cdtrack.study_dictionaries AS
WITH stats AS (
    SELECT study, model, checkpoint, layer, method, seed, checkpoint_rank, layer_rank, step,
           min(dictionary_id) AS dictionary_id,
           min(k) AS k,
           min(cell_id) FILTER (WHERE kl IS NOT NULL) AS cell_id,
           series_id
    FROM cdtrack.planned_results
    GROUP BY study, model, series_id, layer, method, seed, checkpoint_rank, checkpoint, layer_rank, step
)
SELECT stats.*, {{ series_axes }} FROM stats LEFT JOIN cdtrack.series_axes axes USING (series_id);

COMMENT ON VIEW cdtrack.study_dictionaries IS 'A row per planned model, checkpoint, layer, method and seed: the dictionary that all its objectives and penalties share.';
COMMENT ON COLUMN cdtrack.study_dictionaries.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.study_dictionaries.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.study_dictionaries.checkpoint IS 'The checkpoint''s label in this study.';
COMMENT ON COLUMN cdtrack.study_dictionaries.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.study_dictionaries.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.study_dictionaries.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.study_dictionaries.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.study_dictionaries.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.study_dictionaries.step IS 'The checkpoint''s training step, where known.';
COMMENT ON COLUMN cdtrack.study_dictionaries.dictionary_id IS 'The row of dictionaries; NULL until one of its cells is done.';
COMMENT ON COLUMN cdtrack.study_dictionaries.k IS 'The number of concepts; NULL until then.';
COMMENT ON COLUMN cdtrack.study_dictionaries.cell_id IS 'One finished cell that uses it.';
