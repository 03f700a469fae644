"""Alembic revisions; installed as `cdtrack.migrations`."""
