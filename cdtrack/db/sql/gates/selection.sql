{# The 0/1 mask of a row that has a cell_id and a k. It is written from the gaps between the selected concepts, since those of
   a sparse dictionary that never fire have no rows. #}
{% macro selection_of(alias) -%}
rpad(array_to_string(ARRAY(
    SELECT lpad('1', concept - lag(concept, 1, -1) OVER (ORDER BY concept), '0')
    FROM cdtrack.concept_scores c WHERE c.cell_id = {{ alias }}.cell_id AND gate > 0.5 ORDER BY concept
), ''), {{ alias }}.k, '0')::bit varying
{%- endmacro %}
CREATE OR REPLACE FUNCTION cdtrack.selection(cell_id bigint)
RETURNS bit varying LANGUAGE sql STABLE STRICT PARALLEL SAFE AS $$
    SELECT {{ selection_of("r") }}
    FROM {{ counted("results") }} r
    WHERE r.cell_id = selection.cell_id
$$;

COMMENT ON FUNCTION cdtrack.selection IS 'A cell''s 0/1 mask, one bit for each concept; NULL until the cell is done, and if it is retracted.';
