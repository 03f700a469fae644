CREATE OR REPLACE VIEW cdtrack.concept_examples AS
SELECT d.study, d.model, d.checkpoint, d.layer, d.method, d.seed, p.concept, (c.place - 1)::integer AS place,
       d.checkpoint_rank, d.layer_rank, d.dictionary_id, p.quantiles[place]::float8 AS quantile, p.codes[place]::float8 AS code, c.position,
       e.before, e.token, e.after, e.marked, d.series_id, {{ axes_of("d") }}
FROM cdtrack.study_dictionaries d
JOIN cdtrack.dictionaries own ON own.id = d.dictionary_id
JOIN cdtrack.concept_profiles p ON p.dictionary_id = d.dictionary_id
CROSS JOIN unnest(p.positions) WITH ORDINALITY AS c (position, place)
-- The first CASE joins the excerpts last, or a search would unnest the examples again for each one that it finds.
-- The second is as in strongest_passages.
JOIN cdtrack.passage_excerpts e ON (e.input_id, e.position) = (CASE WHEN c.place > 0 THEN own.input_id END, c.position)
     AND CASE WHEN (e.start, e.stop) = (p.starts[place], p.stops[place]) THEN true END;

COMMENT ON VIEW cdtrack.concept_examples IS 'A row per dictionary, concept and place: train passages across the range of the concept''s codes, and the most negative ones.';
COMMENT ON COLUMN cdtrack.concept_examples.concept IS 'The concept''s number in its dictionary.';
COMMENT ON COLUMN cdtrack.concept_examples.place IS 'From 0, by falling code.';
COMMENT ON COLUMN cdtrack.concept_examples.dictionary_id IS 'The row of dictionaries.';
COMMENT ON COLUMN cdtrack.concept_examples.quantile IS 'The code''s place among the concept''s train codes that are not zero, from 0 to 1.';
COMMENT ON COLUMN cdtrack.concept_examples.code IS 'The concept''s code at the token.';
COMMENT ON COLUMN cdtrack.concept_examples.position IS 'The passage''s position in the train split.';
COMMENT ON COLUMN cdtrack.concept_examples.before IS 'Up to 80 characters before the token.';
COMMENT ON COLUMN cdtrack.concept_examples.token IS 'The token''s text; NULL if the tokenizer does not say where its tokens lie.';
COMMENT ON COLUMN cdtrack.concept_examples.after IS 'Up to 40 characters after it.';
COMMENT ON COLUMN cdtrack.concept_examples.marked IS 'What the model read, with the token in ⟦⟧.';
