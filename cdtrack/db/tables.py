"""The declared schema. Migrations build it, and a test holds the two equal.

A text `id` is the SHA-256 of everything that decides the row, so equal work gets equal rows in any study.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

SCHEMA = "cdtrack"

metadata = sa.MetaData(
    schema=SCHEMA,
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_name)s_key",
        "ck": "%(table_name)s_%(constraint_name)s",
    },
)

Time = sa.DateTime(timezone=True)


def _required(name: str, kind: Any, **options: Any) -> sa.Column:
    return sa.Column(name, kind, nullable=False, **options)


def _serial() -> sa.Column:
    return sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True)


def _digest() -> sa.Column:
    return sa.Column("id", sa.Text, primary_key=True)


def _refers(name: str, table: sa.Table, nullable: bool = False, **options: Any) -> sa.Column:
    return sa.Column(name, table.c.id.type, sa.ForeignKey(table.c.id), nullable=nullable, **options)


def _stamp(name: str) -> sa.Column:
    return _required(name, Time, server_default=sa.text("clock_timestamp()"))


def _one_of(column: str, *values: str) -> sa.CheckConstraint:
    return sa.CheckConstraint(f"{column} IN {values}", name=f"{column}_known")


def _number(name: str, low: int | None = None, high: int | None = None, nullable: bool = False) -> sa.Column:
    # NaN sorts above Infinity, so an upper bound refuses both.
    lower = "> '-Infinity'" if low is None else f">= {low}"
    upper = "< 'Infinity'" if high is None else f"<= {high}"
    check = sa.CheckConstraint(f"{name} {lower} AND {name} {upper}", name=f"{name}_valid")
    column = sa.Column(name, sa.Double, nullable=nullable)
    # On the table, since Alembic overlooks a constraint that is given to the column.
    sa.event.listen(column, "after_parent_attach", lambda _, table: table.append_constraint(check))
    return column


# What enqueue defines.

datasets = sa.Table("datasets", metadata, _digest(), _stamp("created_at"), comment="One sample of text.")

passages = sa.Table(
    "passages",
    metadata,
    _refers("dataset_id", datasets, primary_key=True),
    sa.Column("split", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    _required("source", sa.Integer),
    _required("document", sa.Integer),
    _required("text", sa.Text),
    _one_of("split", "train", "calibration", "test"),
    comment="The sampled text, in its fixed order, so that workers need no copy of the sources.",
)

tokenizers = sa.Table("tokenizers", metadata, _digest(), comment="A tokenizer, known by its files.")

tokenizer_files = sa.Table(
    "tokenizer_files",
    metadata,
    _refers("tokenizer_id", tokenizers, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    _required("content", sa.LargeBinary),
    comment="Kept here because the folder that a tokenizer came from may be deleted.",
)

checkpoints = sa.Table(
    "checkpoints",
    metadata,
    _digest(),
    _required("files", JSONB),
    sa.Column("fingerprint", sa.Text),
    comment="Weights, known by hub commit or by the SHA-256 of their files. A worker adds the fingerprint.",
)

checkpoint_locations = sa.Table(
    "checkpoint_locations",
    metadata,
    _refers("checkpoint_id", checkpoints, primary_key=True),
    sa.Column("location", sa.Text, primary_key=True),
    sa.Column("host", sa.Text, primary_key=True),
    _stamp("created_at"),
    comment="Where a checkpoint was seen: a hub repository (host is empty) or a folder on a host.",
)

inputs = sa.Table(
    "inputs",
    metadata,
    _digest(),
    _refers("dataset_id", datasets),
    _refers("tokenizer_id", tokenizers),
    _required("kind", sa.Text),
    _required("tokens", sa.Integer),
    _required("seed", sa.Integer),
    _required("generation", sa.Integer),
    _required("method_version", sa.Integer),
    _one_of("kind", "causal", "masked"),
    comment="A sample of text as one model reads it.",
)

budgets = sa.Table(
    "budgets",
    metadata,
    _digest(),
    _refers("input_id", inputs, nullable=True),
    _refers("checkpoint_id", checkpoints, nullable=True),
    sa.Column("layers", ARRAY(sa.Integer)),
    sa.Column("k", sa.Integer),
    sa.Column("low", sa.Integer),
    sa.Column("high", sa.Integer),
    sa.CheckConstraint("k > 0", name="k_positive"),
    sa.CheckConstraint(
        "num_nulls(input_id, checkpoint_id, layers) = 0 OR "
        "num_nonnulls(input_id, checkpoint_id, layers) = 0 AND k IS NOT NULL",
        name="pinned_or_chosen",
    ),
    comment="K: chosen by the user, or written once by the first worker to measure the pinned sites.",
)

# Who computes, and where their files go.

workers = sa.Table(
    "workers",
    metadata,
    _serial(),
    _required("host", sa.Text),
    _required("pid", sa.Integer),
    _required("device", sa.Text),
    _required("versions", JSONB),
    _required("lease_seconds", sa.Double),
    _stamp("started_at"),
    _stamp("seen_at"),
    sa.Column("stopped_at", Time),
    comment="Every worker that has ever started.",
)

refusals = sa.Table(
    "refusals",
    metadata,
    _refers("worker_id", workers, primary_key=True),
    _refers("checkpoint_id", checkpoints, primary_key=True),
    _required("reason", sa.Text),
    _stamp("created_at"),
    comment="Checkpoints that a worker cannot run, and leaves to others.",
)

stores = sa.Table(
    "stores",
    metadata,
    _serial(),
    _required("uri", sa.Text),
    sa.Column("host", sa.Text),
    _stamp("created_at"),
    comment="The MLflow stores, without credentials. Workers write to the newest. A local one has a host.",
)

artifacts = sa.Table(
    "artifacts",
    metadata,
    _serial(),
    _required("run_id", sa.Text),
    _required("path", sa.Text),
    _required("sha256", sa.Text),
    sa.CheckConstraint("sha256 ~ '^[0-9a-f]{64}$'", name="sha256_valid"),
    comment="A safetensors file in MLflow.",
)

# What cells share. Each row is written once: the first commit wins.

token_ids = sa.Table(
    "token_ids",
    metadata,
    _refers("input_id", inputs, primary_key=True),
    _refers("artifact_id", artifacts),
    comment="The examples that all checkpoints of a model get.",
)

sites = sa.Table(
    "sites",
    metadata,
    _refers("input_id", inputs, primary_key=True),
    _refers("checkpoint_id", checkpoints, primary_key=True),
    sa.Column("layer", sa.Integer, primary_key=True, autoincrement=False),
    _required("module", sa.Text),
    _number("twonn", 0, nullable=True),
    comment="One block's MLP output at one checkpoint, with its TwoNN dimension.",
)

dictionaries = sa.Table(
    "dictionaries",
    metadata,
    _serial(),
    _required("input_id", sa.Text),
    _required("checkpoint_id", sa.Text),
    _required("layer", sa.Integer),
    _required("method", sa.Text),
    _required("k", sa.Integer),
    _required("rank", sa.Integer),
    _required("iterations", sa.Integer),
    _required("converged", sa.Boolean),
    _number("train_nmse", 0),
    _refers("artifact_id", artifacts),
    sa.ForeignKeyConstraint(["input_id", "checkpoint_id", "layer"], list(sites.primary_key)),
    sa.UniqueConstraint("input_id", "checkpoint_id", "layer", "method", "k"),
    sa.CheckConstraint("rank BETWEEN 0 AND k", name="rank_within_k"),
    comment="A site's atoms and codes under one method.",
)

# The queue.

_CLAIMABLE = sa.text("state = 'pending' AND priority IS NOT NULL")

cells = sa.Table(
    "cells",
    metadata,
    _serial(),
    _required("identity", sa.Text, unique=True),
    _required("group_key", sa.Text),
    _refers("input_id", inputs),
    _refers("budget_id", budgets),
    _refers("checkpoint_id", checkpoints),
    # The checkpoint that the cell is measured in: its own, or the study's last for transfer.
    _refers("target_id", checkpoints),
    _required("layer", sa.Integer),
    _required("method", sa.Text),
    _required("objective", sa.Text),
    _number("penalty", 0),
    _required("settings", JSONB),
    _required("method_version", sa.Integer),
    _required("state", sa.Text, server_default="pending"),
    # The highest among the studies that want the cell; NULL if none does.
    sa.Column("priority", sa.Integer),
    _required("attempt", sa.Integer, server_default="0"),
    _required("failures", sa.Integer, server_default="0"),
    _required("alone", sa.Boolean, server_default="false"),
    sa.Column("not_before", Time),
    sa.Column("lease_ends_at", Time),
    sa.Column("error", sa.Text),
    _one_of("state", "pending", "running", "done", "failed"),
    sa.CheckConstraint("(state = 'running') = (lease_ends_at IS NOT NULL)", name="running_has_lease"),
    sa.CheckConstraint("state <> 'failed' OR error IS NOT NULL", name="failure_has_cause"),
    sa.CheckConstraint("objective = 'transfer' OR target_id = checkpoint_id", name="only_transfer_moves"),
    sa.CheckConstraint("layer >= 0 AND failures BETWEEN 0 AND attempt", name="counts_valid"),
    sa.Index("cells_queue", sa.text("priority DESC"), "id", postgresql_where=_CLAIMABLE),
    sa.Index(
        "cells_queue_by_target", "target_id", sa.text("priority DESC"), "id", postgresql_where=_CLAIMABLE
    ),
    sa.Index("cells_running", "target_id", postgresql_where=sa.text("state = 'running'")),
    comment="The unit of work, and the queue.",
)

attempts = sa.Table(
    "attempts",
    metadata,
    _refers("cell_id", cells, primary_key=True),
    sa.Column("attempt", sa.Integer, primary_key=True, autoincrement=False),
    _refers("worker_id", workers),
    _required("group_size", sa.Integer),
    _stamp("started_at"),
    sa.Column("ended_at", Time),
    sa.Column("outcome", sa.Text),
    sa.Column("error", sa.Text),
    _one_of("outcome", "done", "error", "lost", "preempted", "declined"),
    sa.CheckConstraint("(ended_at IS NULL) = (outcome IS NULL)", name="ended_has_outcome"),
    comment="Each time that a worker took a cell, and how that ended.",
)

MEASURES = (
    _number("soft_occupancy", 0, 1),
    _number("hard_occupancy", 0, 1),
    _number("nmse", 0),
    _number("kl", 0),
    _number("kl_se", 0, nullable=True),
    _number("relative_kl", 0, nullable=True),
    _number("delta_ce"),
    _number("accuracy_damage", -100, 100),
    _number("kl_hard", 0),
    _number("kl_full", 0),
    _number("kl_centred", 0),
    _number("kl_shuffled", 0),
    _number("kl_mean", 0),
    _number("kl_zero", 0),
    _number("kl_recovered", high=1, nullable=True),
    _number("calibration_kl_recovered", high=1, nullable=True),
    _number("entropy", 0),
    _number("cross_entropy", 0),
    _number("accuracy", 0, 100),
)

results = sa.Table(
    "results",
    metadata,
    sa.Column("cell_id", sa.BigInteger, primary_key=True, autoincrement=False),
    _required("attempt", sa.Integer),
    _refers("dictionary_id", dictionaries),
    _refers("target_dictionary_id", dictionaries),
    _refers("artifact_id", artifacts),
    _required("mlflow_run_id", sa.Text),
    _required("engine", sa.Text),
    _required("parameters", sa.BigInteger),
    _required("k", sa.Integer),
    *MEASURES,
    sa.ForeignKeyConstraint(["cell_id", "attempt"], list(attempts.primary_key)),
    _one_of("engine", "replay", "hook"),
    sa.CheckConstraint("k > 0", name="k_positive"),
    comment="The measures of a finished cell.",
)

concept_scores = sa.Table(
    "concept_scores",
    metadata,
    sa.Column("cell_id", sa.BigInteger, sa.ForeignKey(results.c.cell_id), primary_key=True),
    sa.Column("concept", sa.Integer, primary_key=True, autoincrement=False),
    _number("gate", 0, 1),
    _number("energy", 0),
    _number("tau", 0),
    _number("omega", 0),
    sa.CheckConstraint("concept >= 0", name="concept_valid"),
    comment="K rows for each finished cell.",
)

# What belongs to a study: names, labels, ranks and wishes.

studies = sa.Table(
    "studies",
    metadata,
    _serial(),
    _required("name", sa.Text, unique=True),
    _required("owner", sa.Text),
    _required("owner_role", sa.Text, server_default=sa.text("CURRENT_USER")),
    _required("priority", sa.Integer),
    _required("definition", JSONB),
    _required("samples", JSONB),
    _stamp("created_at"),
    _stamp("updated_at"),
    comment="A named grid. `definition` is its study file, and `samples` has a digest of each source.",
)

study_models = sa.Table(
    "study_models",
    metadata,
    _refers("study_id", studies, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    _required("kind", sa.Text),
    sa.Column("family", sa.Text),
    sa.Column("replicate_of", sa.Text),
    sa.Column("origin", sa.Text),
    _required("blocks", sa.Integer),
    _required("width", sa.Integer),
    _refers("tokenizer_id", tokenizers),
    _refers("budget_id", budgets),
    _one_of("kind", "causal", "masked"),
    comment="A model of a study. `origin` is its repository or folder.",
)

study_checkpoints = sa.Table(
    "study_checkpoints",
    metadata,
    sa.Column("study_id", sa.BigInteger, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("checkpoint", sa.Text, primary_key=True),
    _required("checkpoint_rank", sa.Integer),
    sa.Column("step", sa.BigInteger),
    _refers("checkpoint_id", checkpoints),
    _required("location", sa.Text),
    sa.ForeignKeyConstraint(["study_id", "model"], list(study_models.primary_key), ondelete="CASCADE"),
    sa.UniqueConstraint("study_id", "model", "checkpoint_rank"),
    comment="A model's checkpoints, in training order.",
)

study_cells = sa.Table(
    "study_cells",
    metadata,
    sa.Column("study_id", sa.BigInteger, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("checkpoint", sa.Text, primary_key=True),
    sa.Column("layer", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("method", sa.Text, primary_key=True),
    sa.Column("objective", sa.Text, primary_key=True),
    sa.Column("penalty", sa.Double, primary_key=True),
    sa.Column("seed", sa.Integer, primary_key=True, autoincrement=False),
    _required("checkpoint_rank", sa.Integer),
    _required("layer_rank", sa.Integer),
    sa.Column("step", sa.BigInteger),
    _refers("cell_id", cells),
    _required("steering", sa.Text, server_default="wanted"),
    sa.ForeignKeyConstraint(
        ["study_id", "model", "checkpoint"], list(study_checkpoints.primary_key), ondelete="CASCADE"
    ),
    _one_of("steering", "wanted", "paused", "cancelled"),
    sa.Index("study_cells_by_cell", "cell_id"),
    comment="A study's grid: the cell at each of its coordinates.",
)
