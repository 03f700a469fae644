CREATE OR REPLACE FUNCTION cdtrack.concept_pairs(previous_id bigint, first_id bigint, dictionary_id bigint)
RETURNS TABLE (
    concept integer, previous_concept integer, flipped boolean, train_correlation double precision,
    correlation double precision, first_concept integer, first_correlation double precision
) LANGUAGE sql STABLE PARALLEL SAFE ROWS 100 SET jit = off AS $$
    SELECT later_concept, p.earlier_concept, p.flipped, p.train_correlation, p.correlation, f.earlier_concept, f.correlation
    FROM (SELECT * FROM cdtrack.matched_concepts WHERE (earlier_id, later_id) = (previous_id, dictionary_id)) AS p
    FULL JOIN (SELECT * FROM cdtrack.matched_concepts WHERE (earlier_id, later_id) = (first_id, dictionary_id)) AS f
    USING (later_concept)
$$;

COMMENT ON FUNCTION cdtrack.concept_pairs IS 'One dictionary''s rows of concept_links.';

CREATE OR REPLACE VIEW cdtrack.concept_links AS
WITH links AS (
    SELECT m.study, m.model, m.checkpoint, m.layer, m.method, m.seed, p.concept, m.checkpoint_rank, m.layer_rank,
           m.previous_checkpoint, p.previous_concept, p.flipped, p.train_correlation, p.correlation,
           p.first_concept, p.first_correlation,
           m.series_id
    FROM cdtrack.checkpoint_matchings m, cdtrack.concept_pairs(m.previous_id, m.first_id, m.dictionary_id) AS p
    WHERE m.matched
)
SELECT links.*, {{ series_axes }} FROM links LEFT JOIN cdtrack.series_axes axes USING (series_id);

COMMENT ON VIEW cdtrack.concept_links IS 'A row per concept of a matched checkpoint that has a partner, however poor, in the checkpoint before or in the first. Partners are assigned one to one, on train.';
COMMENT ON COLUMN cdtrack.concept_links.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.concept_links.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.concept_links.checkpoint IS 'The checkpoint''s label in this study.';
COMMENT ON COLUMN cdtrack.concept_links.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.concept_links.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.concept_links.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.concept_links.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.concept_links.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.concept_links.concept IS 'The atom''s number, from 0 by falling train energy.';
COMMENT ON COLUMN cdtrack.concept_links.previous_checkpoint IS 'The checkpoint before.';
COMMENT ON COLUMN cdtrack.concept_links.previous_concept IS 'The partner in the checkpoint before; NULL if that had too few concepts that vary.';
COMMENT ON COLUMN cdtrack.concept_links.flipped IS 'Whether the partner''s sign is reversed. Only linear methods allow that.';
COMMENT ON COLUMN cdtrack.concept_links.train_correlation IS 'The correlation of their codes on train, after any flip.';
COMMENT ON COLUMN cdtrack.concept_links.correlation IS 'The same on test; NULL if either code is constant there.';
COMMENT ON COLUMN cdtrack.concept_links.first_concept IS 'The partner in the first checkpoint, matched directly.';
COMMENT ON COLUMN cdtrack.concept_links.first_correlation IS 'The test correlation with that partner: the baseline correlation.';
