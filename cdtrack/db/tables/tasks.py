"""Tasks: their rows, each model's token ids for them, and what their cells measure."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from cdtrack.db.tables.columns import metadata, number, one_of, refers, required
from cdtrack.db.tables.definitions import inputs, passages
from cdtrack.db.tables.grids import studies
from cdtrack.db.tables.outcomes import results

study_tasks = sa.Table(
    "study_tasks",
    metadata,
    refers("study_id", studies, primary_key=True),
    sa.Column("task", sa.Text, primary_key=True),
    required("content", sa.Text),
    required("has_foil", sa.Boolean),
    required("fit_on", sa.Text),
    one_of("fit_on", "task", "data"),
    comment="A task of a study. `content` is a digest of its rows, and of the keys that decide how they are used.",
)

task_rows = sa.Table(
    "task_rows",
    metadata,
    sa.Column("dataset_id", sa.Text, primary_key=True),
    sa.Column("split", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    required("prompt", sa.Text),
    required("answer", sa.Text),
    sa.Column("foil", sa.Text),
    required("suffix", sa.Text),
    sa.ForeignKeyConstraint(["dataset_id", "split", "position"], list(passages.primary_key)),
    comment="The parts of a task's passage, whose text is prompt, answer and suffix.",
)

task_examples = sa.Table(
    "task_examples",
    metadata,
    refers("input_id", inputs, primary_key=True),
    sa.Column("split", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("left_out", sa.Text),
    required("input_ids", ARRAY(sa.Integer)),
    sa.Column("target", sa.Integer),
    sa.Column("answer_id", sa.Integer),
    sa.Column("foil_id", sa.Integer),
    required("start", sa.Integer),
    required("stop", sa.Integer),
    required("whole_token", sa.Boolean),
    sa.CheckConstraint("(left_out IS NULL) = (num_nulls(target, answer_id) = 0)", name="used_has_target"),
    sa.Index("task_examples_left_out", "input_id", postgresql_where=sa.text("left_out IS NOT NULL")),
    comment="A task's row as one model reads it, or why that model leaves it out.",
)

TASK_MEASURES = (
    *(number(f"logit_diff{ending}") for ending in ("_clean", "", "_full", "_ablated", "_removed")),
    number("task_accuracy", 0, 1),
    number("task_accuracy_clean", 0, 1),
    *(
        number(f"{name}{end}", nullable=True)
        for name in ("faithfulness", "faithfulness_random", "necessity", "necessity_random")
        for end in ("", "_low", "_high")
    ),
    *(
        number(name, nullable=True)
        for name in ("faithfulness_centred", "calibration_faithfulness", "site_share")
    ),
    *(number(f"logit_diff_clean_{end}", nullable=True) for end in ("low", "high")),
    *(number(f"task_accuracy_clean_{end}", 0, 1, nullable=True) for end in ("low", "high")),
    number("logit_diff_closed", nullable=True),
)

task_results = sa.Table(
    "task_results",
    metadata,
    sa.Column("cell_id", sa.BigInteger, sa.ForeignKey(results.c.cell_id), primary_key=True),
    *TASK_MEASURES,
    comment="The further measures of a task's finished cell.",
)
