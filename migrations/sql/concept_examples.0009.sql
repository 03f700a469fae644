CREATE OR REPLACE VIEW cdtrack.concept_examples AS
SELECT d.study, d.model, d.checkpoint, d.layer, d.method, d.seed, p.concept, (c.place - 1)::integer AS place,
       d.checkpoint_rank, d.layer_rank, d.dictionary_id, c.quantile::float8, c.code::float8, c.position,
       e.before, e.token, e.after, e.marked, d.series_id, {{ series_axes | replace("axes.", "d.") }}
FROM cdtrack.study_dictionaries d
JOIN cdtrack.dictionaries own ON own.id = d.dictionary_id
JOIN cdtrack.concept_profiles p ON p.dictionary_id = d.dictionary_id
CROSS JOIN unnest(p.quantiles, p.codes, p.positions, p.starts, p.stops) WITH ORDINALITY AS c (quantile, code, position, start, stop, place)
-- The first CASE joins the excerpts last, or a search would unnest the examples again for each one that it finds.
-- The second is as in strongest_passages.
JOIN cdtrack.passage_excerpts e ON (e.input_id, e.position) = (CASE WHEN c.place > 0 THEN own.input_id END, c.position)
     AND CASE WHEN (e.start, e.stop) = (c.start, c.stop) THEN true END;
