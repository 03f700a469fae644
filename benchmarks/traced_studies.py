"""Finished studies of tasks, as large as real ones, written straight into an empty database. No model is run.

Every curve is a known shape plus seeded noise, so the views have onsets to find and sentences to write.
"""

from dataclasses import asdict, dataclass

import sqlalchemy as sa

from cdtrack.db import tables as t


@dataclass(frozen=True)
class Traced:
    name: str
    runs: int
    tasks: int
    checkpoints: int
    rows: int = 1000  # of each task
    # Each has 12 heads and an MLP, and all are measured. With none, the study has only the tasks' curves.
    layers: int = 0
    k: int = 32  # of the concepts, which three MLPs get


_FILLERS = {int: "1", float: "0.5", str: "''", bool: "true", list: "'{}'", dict: "'{}'", object: "'{}'"}
# The share of its rise that a curve has made at a cell. Tasks and runs differ in when they rise.
_RISEN = "1 / (1 + exp(:checkpoints * (0.3 + (task % 5 + run % 3) / 20.0) - rank))"

# A row for each cell. A dictionary has the id of the cell that is fitted to the task with it.
_GRID = f"""
    CREATE TEMPORARY TABLE grid ON COMMIT DROP AS
    WITH cells AS (
        SELECT row_number() OVER (ORDER BY run, task, rank, kind, layer, objective, untrained_seed) AS id, *
        FROM generate_series(0, :runs - 1) AS run, generate_series(0, :tasks - 1) AS task,
             generate_series(0, :checkpoints - 1) AS rank, LATERAL (
            SELECT 'behaviour', NULL::text, NULL::integer, NULL::integer
            UNION ALL
            SELECT 'circuit', objective, NULL, NULL
            FROM unnest(ARRAY[NULL, CASE WHEN rank = :checkpoints - 1 THEN 'halves' ELSE 'last_circuit' END]) AS objective
            WHERE :layers > 0
            UNION ALL
            SELECT 'concepts', objective, layer, seed
            FROM generate_series(0, least(:layers, 3) - 1) AS layer,
                 (VALUES ('task', NULL), ('transfer', NULL), ('transfer', 0), ('transfer', 1), ('transfer', 2)) AS masks (objective, seed)
            WHERE seed IS NULL OR rank = :checkpoints - 1
        ) AS kinds (kind, objective, layer, untrained_seed)
    )
    SELECT *, 'run-' || run AS model, 'task-' || task AS task_name, 'checkpoint-' || 100 * (rank + 1) AS checkpoint,
           run || '/' || rank AS checkpoint_id, concat_ws('/', task, kind) AS input_id,
           dense_rank() OVER (ORDER BY task, kind) AS condition_id, dense_rank() OVER (ORDER BY run, task, kind) AS series_id,
           min(id) OVER (PARTITION BY run, task, rank, kind, layer) AS dictionary_id,
           CASE WHEN untrained_seed IS NULL THEN ({_RISEN})::float8 ELSE 0.1 * random() END AS risen
    FROM cells"""


def load(engine: sa.Engine, study: Traced) -> None:
    with engine.begin() as connection:
        # The rows rest on no real checkpoints or files, so foreign keys are not checked.
        connection.exec_driver_sql("SET LOCAL session_replication_role = replica; SET LOCAL jit = off")
        connection.exec_driver_sql("SELECT setseed(0)")
        writer = _Writer(connection, study)
        writer.run(_GRID)
        _add_grid(writer)
        _add_curves(writer)
        _add_circuits(writer)
        _add_concepts(writer)


@dataclass(frozen=True)
class _Writer:
    connection: sa.Connection
    study: Traced

    def run(self, sql: str) -> None:
        self.connection.execute(sa.text(sql), asdict(self.study))

    def add(self, table: sa.Table, source: str, **columns: object) -> None:
        """A row for each of `source`. Columns are SQL, and a required one that is not given gets any value."""
        lacking = [c for c in table.c if not (c.nullable or c.server_default)]
        given = {column.name: _FILLERS[column.type.python_type] for column in lacking} | columns
        self.run(
            f"INSERT INTO {table} ({', '.join(given)}) SELECT {', '.join(map(str, given.values()))} FROM {source}"
        )


def _distinct(columns: str) -> str:
    return f"(SELECT DISTINCT {columns} FROM grid ORDER BY {columns}) AS grid"


def _measure(name: str, value: str, margin: float) -> dict[str, str]:
    return {name: value, f"{name}_low": f"{value} - {margin}", f"{name}_high": f"{value} + {margin}"}


def _resamples(value: str, margin: float) -> str:
    return f"ARRAY(SELECT {value} + {margin} * (2 * random() - 1) FROM generate_series(1, 200))"


def _add_grid(writer: _Writer) -> None:
    add, of_model = writer.add, {"study_id": 1, "model": "model"}
    of_checkpoint = of_model | {
        "checkpoint": "checkpoint",
        "checkpoint_rank": "rank",
        "step": "100 * (rank + 1)",
    }
    add(t.studies, "(SELECT) AS one", id=1, name=":name", has_first_defaults="false")
    add(t.study_tasks, _distinct("task_name"), task="task_name", fit_on="'task'")
    add(
        t.study_models, _distinct("model, run"), **of_model,
        kind="'causal'", replicate_of="CASE WHEN run > 0 THEN 'run-0' END",
    )  # fmt: skip
    add(t.study_checkpoints, _distinct("model, checkpoint, rank"), **of_checkpoint)
    add(
        t.conditions, _distinct("condition_id, task_name, kind"), id="condition_id", task="task_name",
        site="CASE kind WHEN 'concepts' THEN 'mlp' ELSE '' END", k="CASE kind WHEN 'concepts' THEN :k END",
        positions="CASE kind WHEN 'concepts' THEN 'target' WHEN 'circuit' THEN 'all' ELSE '' END",
    )  # fmt: skip
    add(
        t.series, _distinct("series_id, model, condition_id, kind"), **of_model,
        id="series_id", condition_id="condition_id", kind="kind", dtype="'float32'", is_searched="kind = 'concepts'",
    )  # fmt: skip
    add(t.inputs, _distinct("input_id, task"), id="input_id", dataset_id="task", kind="'causal'", seed=0)
    of_mask = {"method": "'svd'", "penalty": 0.003}
    of_cell = {name: f"CASE kind WHEN 'concepts' THEN {value} END" for name, value in of_mask.items()}
    of_cell |= {"layer": "layer", "objective": "objective"}
    add(
        t.cells, "grid", **of_cell, id="id", identity="id", kind="kind", state="'done'", attempt=1, input_id="input_id",
        checkpoint_id="checkpoint_id", target_id="CASE objective WHEN 'transfer' THEN run || '/' || (:checkpoints - 1) ELSE checkpoint_id END",
    )  # fmt: skip
    add(
        t.study_cells, "grid", **of_checkpoint, **of_cell, cell_id="id", series_id="series_id", layer_rank="layer",
        seed="CASE kind WHEN 'concepts' THEN 0 END", untrained_seed="untrained_seed",
    )  # fmt: skip

    rows = """(SELECT (ARRAY['train', 'train', 'calibration', 'test'])[1 + number % 4] AS split, number,
                      number / 4 + CASE number % 4 WHEN 1 THEN :rows / 4 ELSE 0 END AS place,
                      'The keys near the old door of room ' || number AS prompt
               FROM generate_series(0, :rows - 1) AS number) AS numbered"""
    key, of_tasks = {"split": "split", "position": "place"}, f"{_distinct('task')}, {rows}"
    add(t.passages, of_tasks, **key, dataset_id="task", document="number", text="prompt || ' are lost.'")
    add(
        t.task_rows, of_tasks, **key,
        dataset_id="task", prompt="prompt", answer="' are'", foil="' is'", suffix="' lost.'",
    )  # fmt: skip
    add(
        t.task_examples, f"{_distinct('input_id')}, {rows}", **key, input_id="input_id", target=8, answer_id=1, foil_id=2,
        input_ids="ARRAY[510, 10149, 2822, 253, 1711, 3369, 273, 2316, number]",
    )  # fmt: skip


def _add_curves(writer: _Writer) -> None:
    scored = """grid, LATERAL (
        SELECT array_agg(score) AS scores, array_agg(score > 0) AS are_right, array_agg(tanh(score)) AS probability_diffs,
               avg((score > 0)::integer) AS accuracy, avg(score) AS mean
        FROM (SELECT 1.8 * risen + 4 * random() - 2 AS score FROM generate_series(1, :rows)) AS drawn
    ) AS scored WHERE kind = 'behaviour'"""
    writer.add(
        t.behaviour_results, scored, cell_id="id", n=":rows", scores="scores", are_right="are_right",
        probability_diffs="probability_diffs", accuracy_resamples=_resamples("accuracy", 0.02),
        **_measure("accuracy", "accuracy", 0.02), **_measure("logit_diff", "mean", 0.1),
    )  # fmt: skip


def _add_circuits(writer: _Writer) -> None:
    writer.add(
        t.circuit_results, "grid WHERE kind = 'circuit'", cell_id="id",
        logit_diff_clean="4 * risen", logit_diff_empty=0, accuracy_clean="0.5 + 0.45 * risen",
    )  # fmt: skip
    # Each MLP and each layer's first head support the behaviour. The other heads do nothing.
    writer.add(
        t.circuit_masks, "grid, generate_series(0, 1) AS place WHERE kind = 'circuit'", cell_id="id", position="place",
        is_best="objective IS NULL AND place = 0", faithfulness_random=0.1, **_measure("faithfulness", "0.9", 0.03),
        members="ARRAY(SELECT block || part FROM generate_series(0, :layers - 1) AS block, unnest(ARRAY['.0', '.mlp']) AS part)",
    )  # fmt: skip
    components = """(
        SELECT id, place, place / 13 AS block, nullif(place % 13, 12) AS head, place % 13 IN (0, 12) AS matters,
               CASE WHEN place % 13 IN (0, 12) THEN risen * (2 - place / 13 / 10.0) ELSE 0 END + 0.04 * random() - 0.02 AS effect
        FROM grid, generate_series(0, 13 * :layers - 1) AS place WHERE kind = 'circuit' AND objective IS NULL
    ) AS components"""
    writer.add(
        t.circuit_components, components, cell_id="id", position="place", layer="block", head="head", in_circuit="matters",
        component="block || '.' || coalesce(head::text, 'mlp')", site="CASE WHEN head IS NULL THEN 'mlp' ELSE 'head' END",
        verdict="CASE WHEN effect > 0.2 THEN 'supports' ELSE 'no_effect' END", **_measure("effect", "effect", 0.05),
        mean_effect="effect", direct_effect="effect / 2", effect_resamples=_resamples("effect", 0.05),
        induction_score="CASE WHEN head = 0 THEN 0.8 WHEN head > 0 THEN 0.1 * random() END",
        mean="ARRAY(SELECT random() FROM generate_series(1, CASE WHEN head IS NULL THEN 768 ELSE 64 END))",
    )  # fmt: skip


def _add_concepts(writer: _Writer) -> None:
    add, concepts = writer.add, "generate_series(0, :k - 1) AS concept"
    masks, fitted = (
        "(SELECT * FROM grid WHERE kind = 'concepts') AS grid",
        "(SELECT * FROM grid WHERE objective = 'task') AS grid",
    )
    add(
        t.dictionaries, fitted, id="id", input_id="input_id", checkpoint_id="checkpoint_id", layer="layer",
        method="'svd'", k=":k", rank=":k",
    )  # fmt: skip
    add(
        t.results, masks, cell_id="id", dictionary_id="dictionary_id", engine="'replay'", k=":k",
        soft_occupancy=0.25, hard_occupancy=0.25, kl_recovered=0.8,
    )  # fmt: skip
    effect, recovered = "CASE objective WHEN 'task' THEN 2 * risen ELSE 2 END", "1.8 * risen"
    add(
        t.task_results, masks, cell_id="id", logit_diff_clean=4, logit_diff_full=4, logit_diff_ablated=f"4 - {effect}",
        logit_diff=f"4 - {effect} + {recovered}", **_measure("faithfulness", f"{recovered} / {effect}", 0.05),
        faithfulness_by_variance=0.7, faithfulness_random=0.2, faithfulness_random_sd=0.1,
        calibration_faithfulness=0.9, site_share=0.5, task_accuracy=0.9, task_accuracy_clean=0.95, direct_effect="risen",
        recovered_resamples=_resamples(recovered, 0.1), effect_resamples=_resamples(effect, 0.1), direct_resamples=_resamples("risen", 0.1),
    )  # fmt: skip
    add(
        t.concept_scores,
        f"{masks}, {concepts}",
        cell_id="id",
        concept="concept",
        gate="random() ^ 3",
        tau="random()",
    )
    of_concept = {"dictionary_id": "id", "concept": "concept"}
    add(t.effect_sets, fitted, dictionary_id="id")
    add(
        t.concept_effects,
        f"{fitted}, {concepts}",
        **of_concept,
        **_measure("effect", "risen / (1 + concept)", 0.1),
    )
    add(
        t.concept_prompts, f"{fitted}, {concepts}, unnest(ARRAY['highest', 'lowest']) AS extreme, generate_series(0, 4) AS place",
        **of_concept, extreme="extreme", place="place", position="floor(random() * :rows / 2)", code="random()",
    )  # fmt: skip
    pairs = """(
        SELECT earlier.id AS earlier_id, later.id AS later_id FROM grid earlier JOIN grid later USING (series_id, layer, objective)
        WHERE objective = 'task' AND later.rank > 0 AND earlier.rank IN (0, later.rank - 1)
    ) AS pairs"""
    of_pair = {"earlier_id": "earlier_id", "later_id": "later_id"}
    add(t.matchings, pairs, **of_pair)
    add(
        t.matched_concepts, f"{pairs}, {concepts}", **of_pair,
        later_concept="concept", earlier_concept="(concept + later_id) % :k", correlation="1 - 0.35 * random()",
    )  # fmt: skip
