CREATE OR REPLACE VIEW cdtrack.concept_summaries AS
SELECT d.study, d.model, d.checkpoint, d.layer, d.method, d.seed, p.concept, d.checkpoint_rank, d.layer_rank, d.dictionary_id,
       p.frequency, p.mean, p.lowest, p.highest, p.histogram,
       p.promoted, p.promoted_logits, p.suppressed, p.suppressed_logits, d.series_id, {{ axes_of("d") }}
FROM cdtrack.study_dictionaries d, LATERAL (
    SELECT concept, frequency, mean, lowest, highest, histogram, promoted, promoted_logits, suppressed, suppressed_logits
    FROM cdtrack.concept_profiles own LEFT JOIN cdtrack.concept_tokens USING (dictionary_id, concept)
    WHERE own.dictionary_id = d.dictionary_id
    -- A dictionary at a time, or each concept's tokens are looked up on their own.
    OFFSET 0
) AS p;

COMMENT ON VIEW cdtrack.concept_summaries IS 'A row per dictionary and concept that fires on train: how often, how strongly, and which tokens it promotes and suppresses.';
COMMENT ON COLUMN cdtrack.concept_summaries.concept IS 'The concept''s number in its dictionary.';
COMMENT ON COLUMN cdtrack.concept_summaries.dictionary_id IS 'The row of dictionaries.';
COMMENT ON COLUMN cdtrack.concept_summaries.frequency IS 'The share of train rows in which its code is not zero.';
COMMENT ON COLUMN cdtrack.concept_summaries.mean IS 'Its mean train code, zeros included.';
COMMENT ON COLUMN cdtrack.concept_summaries.lowest IS 'Its lowest train code that is not zero.';
COMMENT ON COLUMN cdtrack.concept_summaries.highest IS 'Its highest.';
COMMENT ON COLUMN cdtrack.concept_summaries.histogram IS 'The counts of those codes in 20 equal bins from lowest to highest.';
COMMENT ON COLUMN cdtrack.concept_summaries.promoted IS 'The tokens whose logits its atom raises most directly, without the later blocks; NULL until they are read.';
COMMENT ON COLUMN cdtrack.concept_summaries.promoted_logits IS 'By how much, for one unit of the code.';
COMMENT ON COLUMN cdtrack.concept_summaries.suppressed IS 'The tokens whose logits it lowers most.';
COMMENT ON COLUMN cdtrack.concept_summaries.suppressed_logits IS 'By how much, for one unit of the code.';
