"""What belongs to a study: names, labels, ranks and wishes."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from cdtrack.db.tables.columns import PLACE, metadata, one_of, refers, required, serial, stamp
from cdtrack.db.tables.definitions import (
    budgets,
    checkpoints,
    tokenizers,
)
from cdtrack.db.tables.queue import cells

studies = sa.Table(
    "studies",
    metadata,
    serial(),
    required("name", sa.Text, unique=True),
    required("owner", sa.Text),
    required("owner_role", sa.Text, server_default=sa.text("CURRENT_USER")),
    required("priority", sa.Integer),
    required("definition", JSONB),
    required("samples", JSONB),
    stamp("created_at"),
    stamp("updated_at"),
    required("unpooled_methods", sa.ARRAY(sa.Text), server_default="{}"),
    # As a whole, so that a follower pauses the cells that it adds.
    required("paused", sa.Boolean, server_default="false"),
    # Whether 0.3.0 or an earlier release first enqueued it, whose defaults it then keeps.
    required("has_first_defaults", sa.Boolean, server_default="true"),
    comment="A named grid. `definition` is its study file, and `samples` has a digest of each source.",
)

study_models = sa.Table(
    "study_models",
    metadata,
    refers("study_id", studies, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    required("kind", sa.Text),
    sa.Column("family", sa.Text),
    sa.Column("replicate_of", sa.Text),
    sa.Column("origin", sa.Text),
    required("blocks", sa.Integer),
    required("width", sa.Integer),
    refers("tokenizer_id", tokenizers),
    refers("budget_id", budgets, nullable=True),
    one_of("kind", "causal", "masked"),
    comment="A model of a study. `origin` is its repository or folder.",
)

conditions = sa.Table(
    "conditions",
    metadata,
    serial(),
    sa.Column("task", sa.Text),
    *(required(name, sa.Text) for name in PLACE),
    sa.Column("k", sa.Integer),
    sa.UniqueConstraint("task", *PLACE, "k", postgresql_nulls_not_distinct=True),
    comment="What models have in common when a statistic pools them. `k` is set where K is an axis of the grid.",
)

# It refers to no row of study_models, which enqueue writes anew, so that its id lasts.
series = sa.Table(
    "series",
    metadata,
    serial(),
    refers("study_id", studies),
    required("model", sa.Text),
    refers("condition_id", conditions),
    required("dtype", sa.Text),
    refers("budget_id", budgets, nullable=True),
    sa.Column("sizes", JSONB(none_as_null=True)),
    required("kind", sa.Text, server_default="concepts"),  # of its cells
    # Whether a search chose its site and K. Its layers then differ in their checkpoints and penalties.
    required("is_searched", sa.Boolean, server_default="false"),
    # NULL unless BOS lowers the run's accuracy on sentence pairs. They are then scored without it, or still after it.
    sa.Column("bos", sa.Text),
    one_of("bos", "omitted", "harmful"),
    sa.UniqueConstraint("study_id", "model", "condition_id"),
    comment="A model of a study, with one choice of task, site, positions, K and dtype.",
)

study_checkpoints = sa.Table(
    "study_checkpoints",
    metadata,
    sa.Column("study_id", sa.BigInteger, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("checkpoint", sa.Text, primary_key=True),
    required("checkpoint_rank", sa.Integer),
    sa.Column("step", sa.BigInteger),
    refers("checkpoint_id", checkpoints),
    required("location", sa.Text),
    sa.Column("tokens_seen", sa.BigInteger),
    sa.ForeignKeyConstraint(["study_id", "model"], list(study_models.primary_key), ondelete="CASCADE"),
    sa.UniqueConstraint("study_id", "model", "checkpoint_rank"),
    comment="A model's checkpoints, in training order.",
)

missed_checkpoints = sa.Table(
    "missed_checkpoints",
    metadata,
    sa.Column("study_id", sa.BigInteger, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("checkpoint", sa.Text, primary_key=True),
    sa.Column("step", sa.BigInteger),
    refers("checkpoint_id", checkpoints),
    required("location", sa.Text),
    sa.ForeignKeyConstraint(["study_id", "model"], list(study_models.primary_key), ondelete="CASCADE"),
    comment="Checkpoints that a training run deleted before a worker read them. They are not in the grid.",
)

study_cells = sa.Table(
    "study_cells",
    metadata,
    required("study_id", sa.BigInteger),
    required("model", sa.Text),
    required("checkpoint", sa.Text),
    # These and `layer_rank` are NULL where a cell of the whole model lacks them.
    sa.Column("layer", sa.Integer),
    sa.Column("method", sa.Text),
    sa.Column("objective", sa.Text),
    sa.Column("penalty", sa.Double),
    sa.Column("seed", sa.Integer),
    required("checkpoint_rank", sa.Integer),
    sa.Column("layer_rank", sa.Integer),
    sa.Column("step", sa.BigInteger),
    refers("cell_id", cells, nullable=True),
    required("steering", sa.Text, server_default="wanted"),
    refers("series_id", series),
    # Set for transfer's controls, which stand at the last checkpoint, and count only in `transfer_controls`.
    sa.Column("untrained_seed", sa.Integer),
    sa.UniqueConstraint(
        *("study_id", "model", "checkpoint", "layer", "method", "objective", "penalty", "seed", "series_id"),
        "untrained_seed",
        postgresql_nulls_not_distinct=True,
    ),
    sa.ForeignKeyConstraint(
        ["study_id", "model", "checkpoint"], list(study_checkpoints.primary_key), ondelete="CASCADE"
    ),
    one_of("steering", "wanted", "paused", "cancelled"),
    sa.Index("study_cells_by_cell", "cell_id"),
    comment="A study's grid: the cell at each of its coordinates, or NULL where a deleted checkpoint has left a hole.",
)
