CREATE FUNCTION cdtrack.is_schema_owner() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'cdtrack.studies'::regclass
$$;

COMMENT ON FUNCTION cdtrack.is_schema_owner IS 'Whether the current role acts as the owner of cdtrack''s tables.';

CREATE FUNCTION cdtrack.require_own(study cdtrack.studies) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- By oid, since the study's role may have been dropped.
    IF NOT cdtrack.is_schema_owner() AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = study.owner_role AND pg_has_role(oid, 'USAGE')) THEN
        RAISE insufficient_privilege USING CONSTRAINT = 'study_is_own', MESSAGE = format(
            'the study %L belongs to %s (database role %s), and only that role or the schema''s owner may change it',
            study.name, study.owner, study.owner_role);
    END IF;
END
$$;

COMMENT ON FUNCTION cdtrack.require_own IS 'Raises unless the current role is that study''s, or the schema''s owner.';

CREATE FUNCTION cdtrack.require_own_study() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_TABLE_NAME = 'studies' THEN
        PERFORM cdtrack.require_own(changed::text::cdtrack.studies) FROM changed;
    ELSE
        PERFORM cdtrack.require_own(s) FROM cdtrack.studies s WHERE id IN (SELECT study_id FROM changed);
    END IF;
    RETURN NULL;
END
$$;

COMMENT ON FUNCTION cdtrack.require_own_study IS 'Refuses a change to another role''s study.';

DO $$
DECLARE
    name text;
    event text;
BEGIN
    FOREACH name IN ARRAY ARRAY['studies', 'study_models', 'study_checkpoints', 'missed_checkpoints', 'study_tasks', 'series', 'study_cells'] LOOP
        FOREACH event IN ARRAY ARRAY['insert', 'update', 'delete'] LOOP
            EXECUTE format(
                'CREATE TRIGGER %I AFTER %s ON cdtrack.%I REFERENCING %s TABLE AS changed FOR EACH STATEMENT EXECUTE FUNCTION cdtrack.require_own_study()',
                'own_study_on_' || event, event, name, CASE event WHEN 'insert' THEN 'NEW' ELSE 'OLD' END);
        END LOOP;
    END LOOP;
END
$$;

CREATE FUNCTION cdtrack.require_first_store() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM cdtrack.stores) AND NOT cdtrack.is_schema_owner() THEN
        RAISE insufficient_privilege USING CONSTRAINT = 'store_is_owners', MESSAGE = 'only the schema''s owner may change the team''s MLflow store';
    END IF;
    RETURN NEW;
END
$$;

COMMENT ON FUNCTION cdtrack.require_first_store IS 'A submitter''s first study names a store. After that, only the schema''s owner does.';

CREATE TRIGGER store_is_owners BEFORE INSERT ON cdtrack.stores FOR EACH ROW EXECUTE FUNCTION cdtrack.require_first_store();
