CREATE OR REPLACE VIEW cdtrack.strongest_passages AS
SELECT d.study, d.model, d.checkpoint, d.layer, d.method, d.seed, c.concept, c.place,
       d.checkpoint_rank, d.layer_rank, d.dictionary_id, d.model_kind, c.code, c.position, e.before, e.token, e.after, e.marked,
       d.series_id, {{ series_axes | replace("axes.", "d.") }}
FROM (
    SELECT named.*, own.input_id, i.kind AS model_kind
    FROM cdtrack.study_dictionaries named
    JOIN cdtrack.dictionaries own ON own.id = named.dictionary_id
    JOIN cdtrack.inputs i ON i.id = own.input_id
) AS d
JOIN cdtrack.concept_passages c ON c.dictionary_id = d.dictionary_id
-- A position nearly decides its span. Given two more equalities, the planner would expect one row and nest its loops.
JOIN cdtrack.passage_excerpts e ON (e.input_id, e.position) = (d.input_id, c.position)
     AND CASE WHEN (e.start, e.stop) = (c.start, c.stop) THEN true END;
