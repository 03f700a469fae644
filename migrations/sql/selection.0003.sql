CREATE FUNCTION cdtrack.selection(cell_id bigint)
RETURNS bit varying LANGUAGE sql STABLE STRICT PARALLEL SAFE AS $$
    SELECT string_agg(CASE WHEN gate > 0.5 THEN '1' ELSE '0' END, '' ORDER BY concept)::bit varying
    FROM cdtrack.concept_scores c
    WHERE c.cell_id = selection.cell_id
$$;

COMMENT ON FUNCTION cdtrack.selection IS 'A cell''s 0/1 mask, one bit for each concept; NULL until the cell is done.';
