"""What the paper leaves open: uncertainty, frontiers, onset, passages and lineage."""

from alembic import op

from cdtrack.db.migrate import run_sql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_sql(
        op.get_bind(),
        revision,
        "requirements",
        "recovered",
        "is_weak",
        "cell_uncertainty",
        "seed_spread",
        "quadratic_agreement",
        "frontiers",
        "frontier_at",
        "frontier_comparison",
        "best_masks",
        "onset",
        "study_dictionaries",
        "study_passages",
        "excerpts",
        "strongest_passages",
        "checkpoint_matchings",
        "concept_links",
        "lineage",
        "births",
        "selection",
        "jaccard",
        "selection_spans",
        "checkpoint_overlaps",
        "objective_overlaps",
    )
