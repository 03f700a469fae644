-- The rational approximation 26.2.23 of Abramowitz and Stegun, which is right to within 0.0005.
{# Written out each time, since PostgreSQL inlines no function that has a FROM. #}
{% set t = "sqrt(-2 * ln(0.025 / claims))" %}
CREATE OR REPLACE FUNCTION cdtrack.critical_z(claims double precision) RETURNS double precision
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT {{ t }} - (2.515517 + 0.802853 * {{ t }} + 0.010328 * {{ t }} ^ 2)
                   / (1 + 1.432788 * {{ t }} + 0.189269 * {{ t }} ^ 2 + 0.001308 * {{ t }} ^ 3)
$$;

COMMENT ON FUNCTION cdtrack.critical_z IS 'How many standard errors each of so many two-sided claims needs, for all to hold together at 5% (Bonferroni).';
