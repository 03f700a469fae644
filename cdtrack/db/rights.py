"""What readers, submitters and workers may do. PostgreSQL enforces it, and its own catalogue is the only record."""

import logging
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from cdtrack.domain.errors import CdtrackError

log = logging.getLogger(__name__)

READER, SUBMITTER, WORKER = KINDS = ("reader", "submitter", "worker")

_SUBMITTED = {SUBMITTER: "INSERT"}
_COMPUTED = {WORKER: "INSERT"}
_CHECKED = _SUBMITTED | _COMPUTED

# Every kind reads everything. This is what each may write; nobody may change or delete a result.
WRITES: dict[str, dict[str, str]] = {
    "alembic_version": {},
    "datasets": _SUBMITTED,
    "passages": _SUBMITTED,
    "tokenizers": _SUBMITTED,
    "tokenizer_files": _SUBMITTED,
    "checkpoint_locations": _SUBMITTED,
    "inputs": _SUBMITTED,
    "stores": _SUBMITTED,
    "study_checkpoints": _SUBMITTED,
    "missed_checkpoints": _SUBMITTED,
    # Workers carry a search on through the function `advance_search`.
    "searches": _SUBMITTED,
    "search_needs": _SUBMITTED,
    "conditions": _SUBMITTED,
    "task_rows": _SUBMITTED,
    "task_examples": _SUBMITTED,
    "set_aside_cells": {SUBMITTER: "INSERT, DELETE"},
    "former_checkpoints": {SUBMITTER: "INSERT, DELETE"},
    "deleted_studies": {SUBMITTER: "INSERT, DELETE"},
    "deleted_rows": _SUBMITTED,
    "trashed_cells": {SUBMITTER: "DELETE"},
    "discarded_files": {},
    "study_tasks": {SUBMITTER: "INSERT, DELETE"},
    "series": {SUBMITTER: "INSERT, UPDATE (dtype, budget_id, sizes, is_searched, bos), DELETE"},
    "studies": {SUBMITTER: "INSERT, UPDATE, DELETE"},
    "study_models": {SUBMITTER: "INSERT, DELETE"},
    "study_cells": {SUBMITTER: "INSERT, UPDATE (steering)"},
    "checkpoints": {SUBMITTER: "INSERT", WORKER: "UPDATE (fingerprint)"},
    "budgets": {SUBMITTER: "INSERT", WORKER: "UPDATE (k, low, high)"},
    "cells": {
        SUBMITTER: "INSERT, UPDATE (priority, state, failures, alone, not_before, lease_ends_at, error)",
        WORKER: "UPDATE (attempt, state, failures, alone, not_before, lease_ends_at, error)",
    },
    # Cancelling ends an attempt.
    "attempts": {SUBMITTER: "UPDATE (ended_at, outcome, error)", WORKER: "INSERT, UPDATE"},
    "workers": {WORKER: "INSERT, UPDATE"},
    "refusals": {WORKER: "INSERT, UPDATE, DELETE"},
    "artifacts": {SUBMITTER: "INSERT", WORKER: "INSERT, UPDATE (run_id)"},
    "lost_files": {SUBMITTER: "INSERT", WORKER: "INSERT, DELETE"},
    "superseded_results": {},
    "passage_excerpts": {},
    "saved_dictionaries": {SUBMITTER: "INSERT, UPDATE (artifact_id)"},
    "concept_profiles": _COMPUTED,
    "concept_tokens": _COMPUTED,
    "token_ids": _COMPUTED,
    "sites": _COMPUTED,
    "dictionaries": _COMPUTED,
    "concept_passages": _COMPUTED,
    "matchings": _COMPUTED,
    "matched_concepts": _COMPUTED,
    # Locking a row takes UPDATE.
    "unmatched_cells": {WORKER: "INSERT, UPDATE, DELETE"},
    "matched_studies": {SUBMITTER: "DELETE", WORKER: "INSERT, UPDATE"},
    "results": _COMPUTED,
    "concept_scores": _COMPUTED,
    "task_results": _COMPUTED,
    "table_results": _COMPUTED,
    "behaviour_results": _COMPUTED,
    "circuit_results": _COMPUTED,
    "circuit_masks": _COMPUTED,
    "circuit_components": _COMPUTED,
    "circuit_attention": _COMPUTED,
    "effect_sets": _COMPUTED,
    "concept_effects": _COMPUTED,
    "concept_prompts": _COMPUTED,
    "input_checks": _CHECKED,
    "checkpoint_checks": _CHECKED,
    "retractions": _CHECKED,
    "withdrawn_measures": {},
}

# A role is of a kind if it holds this right on this table, which no other kind gives.
_MARKS = {
    READER: ("alembic_version", "SELECT"),
    SUBMITTER: ("studies", "INSERT"),
    WORKER: ("workers", "INSERT"),
}
_OURS = "FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace AND n.nspname = 'cdtrack'"


def holders(connection: sa.Connection) -> dict[str, list[str]]:
    """The kinds of each role that has been granted any."""
    rows = connection.execute(
        sa.text(f"""SELECT r.rolname, c.relname, a.privilege_type {_OURS}
                    CROSS JOIN aclexplode(c.relacl) a JOIN pg_roles r ON r.oid = a.grantee
                    WHERE a.grantee <> c.relowner""")
    )
    granted = {tuple(row) for row in rows}
    kinds = {role: [kind for kind in KINDS if (role, *_MARKS[kind]) in granted] for role, _, _ in granted}
    return {role: kinds[role] for role in sorted(kinds) if READER in kinds[role]}


def own(connection: sa.Connection) -> list[str]:
    """The kinds of the connected role, however it came by them."""
    ask = sa.text("SELECT has_table_privilege('cdtrack.' || :table, :right)")
    return [
        kind
        for kind, (table, right) in _MARKS.items()
        if connection.scalar(ask, {"table": table, "right": right})
    ]


def owner(connection: sa.Connection) -> sa.Row | None:
    """The schema's owner, and whether the connected role acts as it; None before there is a schema."""
    return connection.execute(
        sa.text(f"""SELECT pg_get_userbyid(relowner) AS name, pg_has_role(relowner, 'USAGE') AS is_me
                    {_OURS} WHERE relname = 'alembic_version'""")
    ).first()


def grant(connection: sa.Connection, role: str, kinds: Collection[str]) -> None:
    """Afterwards the role has these kinds and no others."""
    schema_owner = owner(connection)
    if schema_owner and not schema_owner.is_me:
        raise CdtrackError(
            f"Only the schema's owner, {schema_owner.name}, can grant rights. Connect as that role."
        )
    connection.execute(sa.text("SELECT pg_advisory_xact_lock(hashtext('cdtrack.migrate'))"))
    boundless = connection.scalar(
        sa.text(
            "SELECT pg_has_role(oid, :owner, 'USAGE') OR pg_has_role(oid, :owner, :switches) FROM pg_roles WHERE rolname::text = :role"
        ),
        # Since version 16, whoever creates a role is a member of it, and need not be able to act as it.
        {
            "role": role,
            "owner": schema_owner and schema_owner.name,
            "switches": "SET" if (connection.dialect.server_version_info or (0,)) >= (16,) else "MEMBER",
        },
    )
    if boundless is None:
        raise CdtrackError(
            f"There is no role {role!r} on this server. Create it with `createuser --pwprompt`."
        )
    if boundless:
        raise CdtrackError(
            f"The role {role!r} is a superuser or acts as the schema's owner, so no grant can limit it. "
            "Create another with `createuser --pwprompt`."
        )
    _apply(connection, role, kinds)
    # Without the right to grant these, PostgreSQL only warns.
    for right in ("CONNECT", "TEMPORARY")[: (SUBMITTER in kinds) + bool(kinds)]:
        if not connection.scalar(
            sa.text("SELECT has_database_privilege(:role, current_database(), :right)"),
            {"role": role, "right": right},
        ):
            raise CdtrackError(
                f"The role {role!r} lacks {right} on this database, and only the database's owner can grant that. "
                "Have them do so, and run this again."
            )
    writable = connection.scalars(
        sa.text(f"""SELECT relname {_OURS} WHERE relkind = 'r' AND (
                        has_any_column_privilege(:role, c.oid, 'INSERT, UPDATE')
                        OR has_table_privilege(:role, c.oid, 'DELETE, TRUNCATE')) ORDER BY 1"""),
        {"role": role},
    )
    if beyond := [table for table in writable if not set(WRITES.get(table, ())) & set(kinds)]:
        log.warning(
            "Through PUBLIC or a role that it belongs to, %s can still write to: %s.", role, ", ".join(beyond)
        )


def renew(connection: sa.Connection) -> None:
    """After a migration, whose new tables and rebuilt views start without any rights."""
    for role, kinds in holders(connection).items():
        _apply(connection, role, kinds)


def _apply(connection: sa.Connection, role: str, kinds: Collection[str]) -> None:
    def run(template: str, *names: Any) -> None:
        parameters = {"template": template, "names": list(names)}
        quoted = sa.text("SELECT format(:template, VARIADIC CAST(:names AS text[]))")
        connection.exec_driver_sql(
            connection.scalar(quoted, parameters), execution_options={"no_parameters": True}
        )

    run("REVOKE ALL ON ALL TABLES IN SCHEMA cdtrack FROM %1$I; REVOKE ALL ON SCHEMA cdtrack FROM %1$I", role)
    if not kinds:
        return
    # PUBLIC has these unless the server is hardened. Enqueue stages its cells in a temporary table.
    entry = "CONNECT, TEMPORARY" if SUBMITTER in kinds else "CONNECT"
    run(f"GRANT {entry} ON DATABASE %I TO %I", connection.scalar(sa.text("SELECT current_database()")), role)
    statements = [
        "GRANT USAGE ON SCHEMA cdtrack",
        "GRANT SELECT ON ALL TABLES IN SCHEMA cdtrack",
        "GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA cdtrack",
    ]
    for table in connection.scalars(sa.text(f"SELECT relname {_OURS} WHERE relkind = 'r'")).all():
        if table not in WRITES:
            log.warning("No rights are laid down for cdtrack.%s, so %s can only read it.", table, role)
        writes = WRITES.get(table, {})
        statements += [f"GRANT {writes[kind]} ON cdtrack.{table}" for kind in kinds if kind in writes]
    run("; ".join(f"{statement} TO %1$I" for statement in statements), role)
