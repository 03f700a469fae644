"""Models that are held in bfloat16, the objective `fisher` beside `downstream`, and quicker views."""

from alembic import op

from cdtrack.db.migrate import run_sql

revision = "0009"
down_revision = "0008"

# Each after those that it reads.
FILES = (
    "cell_results",
    "is_local",
    "fisher_comparison",
    "study_warnings",
    "passage_excerpts",
    "strongest_passages",
    "concept_examples",
    "axis_comments",
)


def upgrade() -> None:
    # At once, or a worker that is still running could take one of these and wait for another.
    op.execute(
        "LOCK cdtrack.cells, cdtrack.attempts, cdtrack.results, cdtrack.inputs, cdtrack.dictionaries, cdtrack.concept_passages, cdtrack.concept_profiles"
    )
    op.execute("ALTER TABLE cdtrack.inputs ADD dtype text NOT NULL DEFAULT 'float32'")
    op.execute("""ALTER TABLE cdtrack.results ADD kl_rounding double precision
        CONSTRAINT results_kl_rounding_valid CHECK (kl_rounding >= 0 AND kl_rounding < 'Infinity')""")
    op.execute("""CREATE TABLE cdtrack.passage_excerpts (
        input_id text REFERENCES cdtrack.inputs ON DELETE CASCADE, position integer, start integer, stop integer,
        before text, token text, after text, marked text,
        PRIMARY KEY (input_id, position, start, stop))""")
    op.execute(
        "COMMENT ON TABLE cdtrack.passage_excerpts IS 'The distinct excerpts of concept_passages and concept_profiles. Triggers fill it.'"
    )
    op.execute(
        "CREATE INDEX concept_passages_by_position ON cdtrack.concept_passages (dictionary_id, position)"
    )
    run_sql(op.get_bind(), revision, *FILES)
