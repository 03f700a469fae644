CREATE OR REPLACE FUNCTION cdtrack.median_correlation(earlier bigint, later bigint)
RETURNS double precision LANGUAGE sql STABLE STRICT PARALLEL SAFE AS $$
    SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY correlation)
    FROM cdtrack.matched_concepts
    WHERE earlier_id = earlier AND later_id = later
$$;

COMMENT ON FUNCTION cdtrack.median_correlation IS 'The median test correlation of two dictionaries'' matched concepts.';

CREATE OR REPLACE VIEW cdtrack.checkpoint_matchings AS
WITH steps AS (
    SELECT *, lag(checkpoint) OVER training AS previous_checkpoint,
           lag(dictionary_id) OVER training AS previous_id,
           first_value(dictionary_id) OVER training AS first_id
    FROM cdtrack.study_dictionaries
    WINDOW training AS (PARTITION BY study, model, series_id, layer, method, seed ORDER BY checkpoint_rank)
), stats AS (
    SELECT study, model, checkpoint, layer, method, seed, checkpoint_rank, layer_rank,
           previous_checkpoint, dictionary_id, previous_id, first_id,
           m.later_id IS NOT NULL AS matched,
           cdtrack.median_correlation(previous_id, dictionary_id) AS correlation,
           cdtrack.median_correlation(first_id, dictionary_id) AS first_correlation,
           series_id
    FROM steps
    LEFT JOIN cdtrack.matchings m ON (m.earlier_id, m.later_id) = (previous_id, dictionary_id)
    WHERE checkpoint_rank > 0
)
SELECT stats.*, {{ series_axes }} FROM stats LEFT JOIN cdtrack.series_axes axes USING (series_id);

COMMENT ON VIEW cdtrack.checkpoint_matchings IS 'A row per planned dictionary after the first checkpoint: whether its concepts have been matched with the checkpoint before, and how closely.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.checkpoint IS 'The checkpoint''s label in this study.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.previous_checkpoint IS 'The checkpoint before.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.dictionary_id IS 'This checkpoint''s dictionary; NULL until one of its cells is done.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.previous_id IS 'The dictionary of the checkpoint before, likewise.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.first_id IS 'The dictionary of the first checkpoint, likewise.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.matched IS 'Whether a worker has matched this checkpoint with the one before.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.correlation IS 'Median test correlation of the pairs with the checkpoint before; NULL until matched.';
COMMENT ON COLUMN cdtrack.checkpoint_matchings.first_correlation IS 'The same for the pairs with the first checkpoint: the baseline correlation.';
