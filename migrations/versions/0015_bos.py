"""What became of BOS, in a task of sentence pairs on a run that it throws off."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE cdtrack.series ADD bos text,
            ADD CONSTRAINT series_bos_known CHECK (bos IN ('omitted', 'harmful'))""")
