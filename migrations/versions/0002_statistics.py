"""The paper's summary statistics, as views and functions."""

from alembic import op

from cdtrack.db.migrate import run_sql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql(
        op.get_bind(),
        revision,
        "ratio",
        "planned_results",
        "grid_coverage",
        "operating_points",
        "model_operating_points",
        "method_operating_points",
        "trajectories",
        "tradeoff_classes",
        "checkpoint_correlations",
        "layer_correlations",
        "depth_centre_shifts",
        "path_efficiency",
        "kl_growth",
        "size_comparisons",
        "method_dominance",
        "transfer_endpoints",
        "cell_gate_signal",
        "gate_enrichment",
        "effective_concepts",
        "sign_agreement",
        "metric_correlations",
        "empty_masks",
        "budget_diagnostics",
        "batch_gate_signal",
        "svd_prefix",
        "paper_figures",
        "study_figures",
        "paper_comparison",
    )
