CREATE FUNCTION cdtrack.excerpt(
    dictionary_id bigint, "position" integer, start integer, stop integer, OUT before text, OUT token text, OUT after text, OUT marked text
) LANGUAGE sql STABLE STRICT PARALLEL SAFE AS $$
    SELECT before, token, after,
           CASE WHEN token IS NULL THEN after ELSE before || '⟦' || token || '⟧' || CASE WHEN kind = 'causal' THEN '' ELSE after END END
    FROM cdtrack.dictionaries d
    JOIN cdtrack.inputs i ON i.id = d.input_id
    JOIN cdtrack.passages p ON (p.dataset_id, p.split, p.position) = (i.dataset_id, 'train', excerpt.position)
    CROSS JOIN LATERAL (
        SELECT substr(text, start - least(start, 80) + 1, least(start, 80)) AS before,
               CASE WHEN stop > 0 THEN substr(text, start + 1, stop - start) END AS token,
               substr(text, stop + 1, 40) AS after
    ) AS cut
    WHERE d.id = excerpt.dictionary_id
$$;

COMMENT ON FUNCTION cdtrack.excerpt IS 'The characters [start, stop) of one of a dictionary''s train passages, with what lies around them.';

CREATE VIEW cdtrack.concept_examples AS
SELECT d.study, d.model, d.checkpoint, d.layer, d.method, d.seed, p.concept, (e.place - 1)::integer AS place,
       d.checkpoint_rank, d.layer_rank, d.dictionary_id, e.quantile::float8, e.code::float8, e.position,
       shown.before, shown.token, shown.after, shown.marked, d.series_id, {{ series_axes }}
FROM cdtrack.study_dictionaries d
JOIN cdtrack.concept_profiles p ON p.dictionary_id = d.dictionary_id
CROSS JOIN unnest(p.quantiles, p.codes, p.positions, p.starts, p.stops) WITH ORDINALITY AS e (quantile, code, position, start, stop, place)
CROSS JOIN cdtrack.excerpt(d.dictionary_id, e.position, e.start, e.stop) AS shown
LEFT JOIN cdtrack.series_axes axes ON axes.series_id = d.series_id;

COMMENT ON VIEW cdtrack.concept_examples IS 'A row per dictionary, concept and place: train passages across the range of the concept''s codes, and the most negative ones.';
COMMENT ON COLUMN cdtrack.concept_examples.study IS 'The study''s name.';
COMMENT ON COLUMN cdtrack.concept_examples.model IS 'The model''s name in this study.';
COMMENT ON COLUMN cdtrack.concept_examples.checkpoint IS 'The checkpoint''s label in this study.';
COMMENT ON COLUMN cdtrack.concept_examples.layer IS 'The block, from 0.';
COMMENT ON COLUMN cdtrack.concept_examples.method IS 'How the dictionary was fitted.';
COMMENT ON COLUMN cdtrack.concept_examples.seed IS 'Drives the sampling and every fit.';
COMMENT ON COLUMN cdtrack.concept_examples.concept IS 'The concept''s number in its dictionary.';
COMMENT ON COLUMN cdtrack.concept_examples.checkpoint_rank IS 'The checkpoint''s place in training order, from 0.';
COMMENT ON COLUMN cdtrack.concept_examples.layer_rank IS 'The layer''s place among the model''s layers in this study, from 0.';
COMMENT ON COLUMN cdtrack.concept_examples.dictionary_id IS 'The row of dictionaries.';
COMMENT ON COLUMN cdtrack.concept_examples.place IS 'From 0, by falling code.';
COMMENT ON COLUMN cdtrack.concept_examples.quantile IS 'The code''s place among the concept''s train codes that are not zero, from 0 to 1.';
COMMENT ON COLUMN cdtrack.concept_examples.code IS 'The concept''s code at the token.';
COMMENT ON COLUMN cdtrack.concept_examples.position IS 'The passage''s position in the train split.';
COMMENT ON COLUMN cdtrack.concept_examples.before IS 'Up to 80 characters before the token.';
COMMENT ON COLUMN cdtrack.concept_examples.token IS 'The token''s text; NULL if the tokenizer does not say where its tokens lie.';
COMMENT ON COLUMN cdtrack.concept_examples.after IS 'Up to 40 characters after it.';
COMMENT ON COLUMN cdtrack.concept_examples.marked IS 'What the model read, with the token in ⟦⟧.';
