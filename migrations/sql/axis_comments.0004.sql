-- Every view's axes mean what those of series_axes do.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('COMMENT ON COLUMN cdtrack.%I.%I IS %L', relname, shown.attname, col_description(axis.attrelid, axis.attnum))
        FROM pg_class c
        JOIN pg_attribute shown ON shown.attrelid = c.oid
        JOIN pg_attribute axis ON axis.attrelid = 'cdtrack.series_axes'::regclass AND axis.attname = shown.attname
        WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'v' AND col_description(c.oid, shown.attnum) IS NULL
          AND pg_has_role(relowner, 'USAGE')
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
