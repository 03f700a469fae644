-- Thousands of concepts share each excerpt. With a table of the distinct ones, a search reads each only once.
{% macro added_from(rows) %}
    INSERT INTO cdtrack.passage_excerpts
    SELECT input_id, position, start, stop, cut.*
    FROM (
        SELECT input_id, position, start, stop, min(dictionary_id) AS dictionary_id
        FROM {{ rows }} AS c JOIN cdtrack.dictionaries d ON d.id = c.dictionary_id
        GROUP BY 1, 2, 3, 4
    ) AS spans, cdtrack.excerpt(dictionary_id, position, start, stop) AS cut
    WHERE NOT EXISTS (
        SELECT FROM cdtrack.passage_excerpts held
        WHERE (held.input_id, held.position, held.start, held.stop) = (spans.input_id, spans.position, spans.start, spans.stop)
        OFFSET 0
    )
    -- In order, or two workers could wait for each other.
    ORDER BY 1, 2, 3, 4
    ON CONFLICT DO NOTHING;
{% endmacro %}

{% for table, spans in (
    ("concept_passages", "%s"),
    ("concept_profiles", "(SELECT dictionary_id, one.* FROM %s, unnest(positions, starts, stops) AS one (position, start, stop))"),
) %}
CREATE FUNCTION cdtrack.add_excerpts_of_{{ table }}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = '' AS $$
BEGIN
{{ added_from(spans % "added") }}
    RETURN NULL;
END
$$;

COMMENT ON FUNCTION cdtrack.add_excerpts_of_{{ table }} IS 'A trigger: it adds the new excerpts of {{ table }} to passage_excerpts.';

{% for event in ("insert", "update") %}
CREATE TRIGGER excerpts_are_added_on_{{ event }} AFTER {{ event }} ON cdtrack.{{ table }} REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION cdtrack.add_excerpts_of_{{ table }}();
{% endfor %}

{{ added_from(spans % ("cdtrack." + table)) }}
{% endfor %}

ANALYZE cdtrack.passage_excerpts;
