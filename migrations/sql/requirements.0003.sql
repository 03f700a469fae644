-- A mistyped argument would otherwise give no rows, or a verdict that looks real.
CREATE FUNCTION cdtrack.require_share(name text, value double precision)
RETURNS void LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF value IS NULL OR value NOT BETWEEN 0 AND 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s must be from 0 to 1, not %s', name, coalesce(value::text, 'NULL'));
    END IF;
END
$$;

COMMENT ON FUNCTION cdtrack.require_share IS 'Raises unless the argument of that name is from 0 to 1.';

CREATE FUNCTION cdtrack.require_study(study text)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM cdtrack.studies WHERE name = study) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('there is no study called %L', study);
    END IF;
END
$$;

COMMENT ON FUNCTION cdtrack.require_study IS 'Raises unless the study exists.';

CREATE FUNCTION cdtrack.require_objective(study_name text, wanted text)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdtrack.require_study(study_name);
    IF NOT EXISTS (SELECT FROM cdtrack.planned_results WHERE study = study_name AND objective = wanted) THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'study %L has no cell with the objective %L. It has: %s', study_name, wanted,
            (SELECT coalesce(string_agg(DISTINCT objective, ', '), 'none') FROM cdtrack.planned_results WHERE study = study_name)
        );
    END IF;
END
$$;

COMMENT ON FUNCTION cdtrack.require_objective IS 'Raises unless the study plans a cell with that objective.';
