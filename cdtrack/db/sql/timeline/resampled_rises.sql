CREATE OR REPLACE FUNCTION cdtrack.resampled_rises(
    gains real[], ranks integer[], OUT forms_at integer[], OUT lost_at integer[], OUT begins_at_rank integer[]
) LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    checkpoints integer := cardinality(ranks);
    peak real;
    at integer;
BEGIN
    -- Loops, since a query for each resample takes twice as long. Beyond either end a gain is NULL, which ends a WHILE.
    FOR resample IN 1..array_length(gains, 2) LOOP
        peak := NULL;
        FOR place IN 1..checkpoints LOOP peak := greatest(peak, gains[place][resample]); END LOOP;

        at := checkpoints;
        WHILE gains[at][resample] >= peak / 2 LOOP at := at - 1; END LOOP;
        forms_at[resample] := at + 1;

        at := checkpoints;
        WHILE gains[at][resample] < peak / 2 LOOP at := at - 1; END LOOP;
        lost_at[resample] := at + 1;

        at := 1;
        WHILE gains[at][resample] < peak / 4 LOOP at := at + 1; END LOOP;
        begins_at_rank[resample] := ranks[at];
    END LOOP;
END
$$;

COMMENT ON FUNCTION cdtrack.resampled_rises IS 'The timeline''s rule in each resample. gains has a row for each checkpoint, and a column for each resample. It gives the place, from 1, from which the curve keeps half of its peak; that from which it stays under half; and the rank at which it first has a quarter.';
