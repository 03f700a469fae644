CREATE FUNCTION cdtrack.delete_results(cell_ids bigint[]) RETURNS void LANGUAGE sql AS $$
    DELETE FROM cdtrack.concept_scores WHERE cell_id = ANY(cell_ids);
    DELETE FROM cdtrack.task_results WHERE cell_id = ANY(cell_ids);
    DELETE FROM cdtrack.unmatched_cells WHERE cell_id = ANY(cell_ids);
    DELETE FROM cdtrack.withdrawn_measures WHERE cell_id = ANY(cell_ids);
    DELETE FROM cdtrack.results WHERE cell_id = ANY(cell_ids);
$$;

COMMENT ON FUNCTION cdtrack.delete_results IS 'With all their rows. It runs with the rights of its caller, so only the schema''s owner can use it.';

CREATE FUNCTION cdtrack.delete_dictionaries(ids bigint[]) RETURNS void LANGUAGE sql AS $$
    DELETE FROM cdtrack.matched_concepts WHERE earlier_id = ANY(ids) OR later_id = ANY(ids);
    DELETE FROM cdtrack.matchings WHERE earlier_id = ANY(ids) OR later_id = ANY(ids);
    DELETE FROM cdtrack.concept_effects WHERE dictionary_id = ANY(ids);
    DELETE FROM cdtrack.concept_prompts WHERE dictionary_id = ANY(ids);
    DELETE FROM cdtrack.effect_sets WHERE dictionary_id = ANY(ids);
    DELETE FROM cdtrack.concept_passages WHERE dictionary_id = ANY(ids);
    DELETE FROM cdtrack.concept_profiles WHERE dictionary_id = ANY(ids);
    DELETE FROM cdtrack.concept_tokens WHERE dictionary_id = ANY(ids);
    DELETE FROM cdtrack.dictionaries WHERE id = ANY(ids);
$$;

COMMENT ON FUNCTION cdtrack.delete_dictionaries IS 'With all their rows, once no result uses them. Only the schema''s owner can use it.';

CREATE FUNCTION cdtrack.resting_on(lost bigint, OUT dictionary_ids bigint[], OUT cell_ids bigint[]) LANGUAGE sql STABLE AS $$
    WITH own AS (SELECT id FROM cdtrack.dictionaries WHERE artifact_id = lost), affected AS (
        TABLE own UNION SELECT id FROM cdtrack.dictionaries WHERE text_id IN (TABLE own)
    )
    SELECT ARRAY(TABLE affected), ARRAY(
        SELECT cell_id FROM cdtrack.results
        WHERE artifact_id = lost OR dictionary_id IN (TABLE affected) OR target_dictionary_id IN (TABLE affected)
    )
$$;

COMMENT ON FUNCTION cdtrack.resting_on IS 'The dictionaries and the results that must go if this artifact cannot be made again bit for bit.';

-- Workers may delete no result. This is their one way to have one computed again, and it keeps the old one.
CREATE FUNCTION cdtrack.supersede(lost bigint) RETURNS SETOF text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    going record;
BEGIN
    IF NOT has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), 'cdtrack.workers', 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'only a worker may supersede results';
    END IF;
    DELETE FROM cdtrack.lost_files WHERE artifact_id = lost;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    -- First, so that no result with one of them is committed unseen.
    PERFORM FROM cdtrack.dictionaries WHERE id = ANY((SELECT dictionary_ids FROM cdtrack.resting_on(lost))::bigint[]) ORDER BY id FOR UPDATE;
    SELECT * INTO going FROM cdtrack.resting_on(lost);
    PERFORM FROM cdtrack.cells WHERE id = ANY(going.cell_ids) ORDER BY id FOR NO KEY UPDATE;

    RETURN QUERY
    WITH kept AS (
        INSERT INTO cdtrack.superseded_results (cell_id, attempt, result)
        SELECT r.cell_id, r.attempt, to_jsonb(r) || coalesce(to_jsonb(t), '{}') || jsonb_build_object('concepts', (
            SELECT jsonb_agg(to_jsonb(c) - 'cell_id' ORDER BY concept) FROM cdtrack.concept_scores c WHERE c.cell_id = r.cell_id))
        FROM cdtrack.results r LEFT JOIN cdtrack.task_results t USING (cell_id)
        WHERE r.cell_id = ANY(going.cell_ids)
        RETURNING result
    )
    SELECT result ->> 'mlflow_run_id' FROM kept;
    UPDATE cdtrack.attempts SET outcome = 'superseded' WHERE cell_id = ANY(going.cell_ids) AND outcome = 'done';
    UPDATE cdtrack.cells SET state = 'pending', failures = 0 WHERE id = ANY(going.cell_ids) AND state = 'done';
    PERFORM cdtrack.delete_results(going.cell_ids), cdtrack.delete_dictionaries(going.dictionary_ids);
END
$$;

COMMENT ON FUNCTION cdtrack.supersede IS 'For a row of lost_files: moves the results that rest on it to superseded_results, puts their cells back in the queue, and gives their MLflow runs.';
