CREATE OR REPLACE VIEW cdtrack.strongest_passages AS
WITH passages AS (
    SELECT d.study, d.model, d.checkpoint, d.layer, d.method, d.seed, e.concept, e.place,
           d.checkpoint_rank, d.layer_rank, d.dictionary_id, e.model_kind, e.code, e.position, e.before, e.token, e.after,
           CASE WHEN e.token IS NULL THEN e.after
                WHEN e.model_kind = 'causal' THEN e.before || '⟦' || e.token || '⟧'
                ELSE e.before || '⟦' || e.token || '⟧' || e.after
           END AS marked, d.series_id
    FROM cdtrack.study_dictionaries d, cdtrack.excerpts(d.dictionary_id) AS e
)
SELECT passages.*, {{ series_axes }} FROM passages LEFT JOIN cdtrack.series_axes axes USING (series_id);

COMMENT ON VIEW cdtrack.strongest_passages IS 'A row per dictionary, concept and place: the train passages with the concept''s largest positive codes (or most negative, if it has none), around the target token.';
COMMENT ON COLUMN cdtrack.strongest_passages.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.strongest_passages.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.strongest_passages.checkpoint IS 'The checkpoint''s label in this study.';
COMMENT ON COLUMN cdtrack.strongest_passages.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.strongest_passages.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.strongest_passages.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.strongest_passages.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.strongest_passages.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.strongest_passages.model_kind IS 'causal or masked.';
COMMENT ON COLUMN cdtrack.strongest_passages.concept IS 'The atom''s number, from 0 by falling train energy.';
COMMENT ON COLUMN cdtrack.strongest_passages.place IS '0 for the concept''s strongest passage, 1 for the next.';
COMMENT ON COLUMN cdtrack.strongest_passages.dictionary_id IS 'The row of dictionaries, as in cell_results.';
COMMENT ON COLUMN cdtrack.strongest_passages.code IS 'The concept''s code on this passage.';
COMMENT ON COLUMN cdtrack.strongest_passages.position IS 'The passage''s place in the train split of study_passages.';
COMMENT ON COLUMN cdtrack.strongest_passages.before IS 'Up to 80 characters before the target token.';
COMMENT ON COLUMN cdtrack.strongest_passages.token IS 'The target token: the last that a causal model read, or the one hidden from a masked model. NULL if the tokenizer does not say where its tokens lie.';
COMMENT ON COLUMN cdtrack.strongest_passages.after IS 'Up to 40 characters after it, which a causal model has not read.';
COMMENT ON COLUMN cdtrack.strongest_passages.marked IS 'before, the token between ⟦ and ⟧ and, for a masked model only, after.';
