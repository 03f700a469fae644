{# The function standard_error as a subquery, which saves a call for each row. In a select list, unnest is twice as fast as in
   FROM, where it first stores its rows. #}
{% macro standard_error(resamples) -%}
(SELECT stddev_samp(value) FROM (SELECT unnest({{ resamples }}) AS value) AS drawn)
{%- endmacro %}
CREATE OR REPLACE FUNCTION cdtrack.standard_error(resamples real[]) RETURNS double precision
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT {{ standard_error("resamples") }}
$$;

COMMENT ON FUNCTION cdtrack.standard_error IS 'Of a mean, from its stored resamples. NULL without any.';
