"""Claim cells, keep their lease, call the engine, commit."""
