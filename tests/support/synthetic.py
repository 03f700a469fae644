"""Seeded synthetic studies, written straight into the tables. No model is run, and no artifact exists.

    synthetic.load(engine, synthetic.Study("mine", seeds=(0, 1), pending=0.2, empty=0.1))
    synthetic.load(engine, synthetic.PAPER)

Studies with the same `generation` share the cells that they have in common; the first to be loaded decides them.
"""

import functools
import hashlib
import itertools
import zlib
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cdtrack.domain.catalogue import DEFAULT_METHODS, DEFAULT_OBJECTIVES, METHOD_VERSION
from cdtrack.domain.plan import Condition
from tests.support import synthetic_concepts, synthetic_tasks


@dataclass(frozen=True)
class Model:
    name: str
    kind: str = "causal"
    family: str | None = None
    parameters: int = 10**6
    k: int = 8
    steps: tuple[int, ...] = (0, 100, 1000, 10000)
    layers: tuple[int, ...] = (0, 2, 5)
    replicate_of: str | None = None
    chosen_k: bool = False  # as with `concepts` in a study file
    condition: Condition = Condition()  # noqa: RUF009 - frozen
    twin: bool = False  # the second checkpoint has the first one's files


@dataclass(frozen=True)
class Study:
    name: str = "synthetic"
    models: tuple[Model, ...] = (
        Model("small", family="lm"),
        Model("large", family="lm", parameters=10**7, k=12),
        Model("encoder", kind="masked"),
    )
    methods: tuple[str, ...] = DEFAULT_METHODS
    objectives: tuple[str, ...] = DEFAULT_OBJECTIVES
    penalties: tuple[float, ...] = (0.001,)
    seeds: tuple[int, ...] = (0,)
    generation: int = 0
    passages: tuple[int, int] = (12, 40)  # how many in train, and words in each
    # Chances, for each cell or dictionary.
    pending: float = 0
    failed: float = 0
    empty: float = 0
    zero_kl: float = 0
    vanishing: float = 0  # values that are zero, or so small that their square underflows
    unmatched: float = 0
    ties: bool = False  # every value on a coarse grid


def _full(name, kind, family, millions, k, blocks):
    steps = (1000, 2000, 4000, 8000, 16000, 32000, 64000, 143000)
    layers = tuple(int(i * (blocks - 1) / 5 + 0.5) for i in range(6))
    return Model(name, kind, family, millions * 10**6, k, steps, layers)


# 5,376 cells and 677,376 concept rows.
PAPER = Study(
    "paper-size",
    (
        _full("causal-70m", "causal", "causal", 70, 64, 6),
        _full("causal-160m", "causal", "causal", 160, 96, 12),
        _full("causal-410m", "causal", "causal", 410, 128, 24),
        _full("causal-1b", "causal", "causal", 1000, 160, 16),
        _full("other-1b", "causal", None, 1200, 194, 16),
        _full("masked-210m", "masked", "masked", 210, 96, 12),
        _full("masked-610m", "masked", "masked", 610, 144, 26),
    ),
    passages=(2048, 300),
    empty=0.05,
)

# A synthetic study has only a grid of concepts, and so no rows in these views.
OF_WHOLE_MODEL = (
    "behaviour_curves",
    "circuit_cells",
    "circuit_overlaps",
    "circuits",
    "components",
    "empty_circuits",
    "head_roles",
    "task_scores",
    "trial_sites",
)

# For the functions of a study. With these, synthetic studies get every verdict.
ARGUMENTS = {
    "objective": ["downstream", "transfer"],
    "min_recovered": 0.5,
    "max_occupancy": 0.5,
    "occupancy": 0.3,
    "min_correlation": 0.6,
    "min_accuracy": 0.7,
    "min_site_share": 0.1,
    "min_faithfulness": 0.5,
}

# In the order that their foreign keys need.
_SHARED = ("datasets", "tokenizers", "checkpoints", "inputs", "budgets", "sites")
_NUMBERED = ("workers", "artifacts", "studies", "series", "dictionaries", "cells")
_REST = ("attempts", "results", "study_models", "study_checkpoints", "study_cells")


def load(engine, study=None, *, checked=True):
    """Without `checked`, foreign keys and the triggers that check are skipped: several times faster, for superusers only."""
    with engine.begin() as connection:
        cursor = connection.connection.driver_connection.cursor()
        cursor.execute("SET LOCAL jit = off")
        if not checked:
            cursor.execute("SET LOCAL session_replication_role = replica")
        rows = _Rows(cursor, study or Study())
        for table in _SHARED:
            for row in rows.tables[table].values():
                values = ", ".join(["%s"] * len(row))
                insert = (
                    f"INSERT INTO cdtrack.{table} ({', '.join(row)}) VALUES ({values}) ON CONFLICT DO NOTHING"
                )
                cursor.execute(insert, list(row.values()))
        for table in (*_NUMBERED, *_REST):
            _copy(cursor, table, list(rows.tables[table].values()))
        for table in _NUMBERED:
            cursor.execute(
                f"SELECT setval(pg_get_serial_sequence('cdtrack.{table}', 'id'), max(id)) FROM cdtrack.{table}"
            )
        with cursor.copy("COPY cdtrack.concept_scores FROM STDIN (FORMAT binary)") as copy:
            copy.write(b"PGCOPY\n\xff\r\n\0" + bytes(8))
            for block in rows.concepts:
                copy.write(block)
            copy.write(b"\xff\xff")
        cursor.execute("ANALYZE " + ", ".join(f"cdtrack.{t}" for t in (*rows.tables, "concept_scores")))
        datasets = {seed: _digest(seed) for seed in rows.study.seeds if rows.study.models}
        if not checked:
            _enable_excerpt_triggers(cursor, "ALWAYS")
        synthetic_concepts.add(cursor, rows.study, rows.study_id, datasets)
        if not checked:
            _enable_excerpt_triggers(cursor, "")
        if any(model.condition.task for model in rows.study.models):
            synthetic_tasks.add(cursor, rows.study_id)


def _enable_excerpt_triggers(cursor, when):
    for table in ("concept_passages", "concept_profiles"):
        cursor.execute(f"ALTER TABLE cdtrack.{table} ENABLE {when} TRIGGER excerpts_are_added_on_insert")


def _copy(cursor, table, rows):
    if rows:
        with cursor.copy(f"COPY cdtrack.{table} ({', '.join(rows[0])}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(list(row.values()))


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _random(*parts):
    return np.random.default_rng(zlib.crc32(repr(parts).encode()))


class _Rows:
    """Every row that one study adds."""

    def __init__(self, cursor, study):
        self.study, self.tables, self.concepts = study, defaultdict(dict), []
        self.numbers = {
            table: itertools.count(
                cursor.execute(f"SELECT max(id) + 1 FROM cdtrack.{table}").fetchone()[0] or 1
            )
            for table in _NUMBERED
        }
        self.cells = dict(cursor.execute("SELECT identity, id FROM cdtrack.cells").fetchall())
        found = cursor.execute(
            "SELECT id, input_id, checkpoint_id, layer, method, k FROM cdtrack.dictionaries"
        )
        self.dictionaries = {row[1:]: row[0] for row in found}
        self.conditions = {}
        for condition in dict.fromkeys(model.condition for model in study.models):
            self.conditions[condition] = cursor.execute(
                """INSERT INTO cdtrack.conditions (task, site, positions, k) VALUES (%s, %s, %s, %s)
                   ON CONFLICT (task, site, positions, k) DO UPDATE SET k = excluded.k RETURNING id""",
                (condition.task, condition.site, condition.positions, condition.k),
            ).fetchone()[0]
        self.worker = self.add(
            "workers", host="synthetic", pid=1, device="cpu", versions="{}", lease_seconds=60
        )
        self.artifact = self.add("artifacts", run_id="none", path="none", sha256="0" * 64)
        self.study_id = self.add(
            "studies", name=study.name, owner="synthetic", priority=0, definition="{}", samples="{}"
        )
        self.add("tokenizers", id="synthetic")
        for model in study.models:
            self.add_model(model)

    def add(self, table, **row):
        if table in _NUMBERED:
            row["id"] = next(self.numbers[table])
        rows = self.tables[table]
        # A model's series have its row and its checkpoints in common.
        named = table in ("study_models", "study_checkpoints") and (row["model"], row.get("checkpoint"))
        rows[named or (repr(row) if table in _SHARED else len(rows))] = row
        return row.get("id")

    def add_model(self, model):
        study, owner = self.study, {"study_id": self.study_id, "model": model.name}
        steps = [model.steps[0] if model.twin and i == 1 else step for i, step in enumerate(model.steps)]
        weights = [self.add("checkpoints", id=_digest(model.name, step), files="{}") for step in steps]
        other = [model.condition] * (model.condition != Condition())
        inputs = {
            seed: self.add(
                "inputs", id=_digest(model.kind, seed, study.generation, *other), dataset_id=self.add("datasets", id=_digest(seed)),
                tokenizer_id="synthetic", kind=model.kind, tokens=256, seed=seed, generation=study.generation,
                method_version=METHOD_VERSION,
            )
            for seed in study.seeds
        }  # fmt: skip
        pin = {"input_id": inputs[study.seeds[0]], "checkpoint_id": weights[-1], "layers": list(model.layers)}
        clamps = {} if model.chosen_k else {**pin, "low": model.k // 2, "high": model.k * 2}
        budget = self.add("budgets", id=_digest(model.name, model.k, model.chosen_k), k=model.k, **clamps)
        self.add(
            "study_models", **owner, kind=model.kind, family=model.family, replicate_of=model.replicate_of,
            blocks=max(model.layers) + 1, width=model.k * 8, tokenizer_id="synthetic", budget_id=budget,
        )  # fmt: skip
        series = self.add(
            "series",
            **owner,
            condition_id=self.conditions[model.condition],
            dtype="float32",
            budget_id=budget,
        )
        for rank, step in enumerate(model.steps):
            point = {**owner, "checkpoint": f"step{step}", "checkpoint_rank": rank, "step": step}
            self.add("study_checkpoints", **point, checkpoint_id=weights[rank], location="synthetic")
            grid = (enumerate(model.layers), study.methods, study.objectives, study.penalties, study.seeds)
            for (layer_rank, layer), method, objective, penalty, seed in itertools.product(*grid):
                cell = {
                    "input_id": inputs[seed], "budget_id": budget, "checkpoint_id": weights[rank],
                    "target_id": weights[-1 if objective == "transfer" else rank],
                    "layer": layer, "method": method, "objective": objective, "penalty": penalty,
                }  # fmt: skip
                self.add(
                    "study_cells", **point, layer=layer, layer_rank=layer_rank, method=method, objective=objective,
                    penalty=penalty, seed=seed, series_id=series, cell_id=self.cell(model, cell, rank / len(steps)),
                )  # fmt: skip

    def cell(self, model, cell, progress):
        identity = _digest(cell)
        if identity in self.cells:
            return self.cells[identity]
        random = _random(identity)
        draw = random.random()
        state = (
            "pending" if draw < self.study.pending else "failed" if draw >= 1 - self.study.failed else "done"
        )
        error = "The activations are not finite." if state == "failed" else None
        cell_id = self.cells[identity] = self.add(
            "cells", **cell, identity=identity, group_key=cell["target_id"], settings="{}",
            method_version=METHOD_VERSION, state=state, priority=0, attempt=int(state != "pending"),
            failures=int(state == "failed"), error=error,
        )  # fmt: skip
        if state != "pending":
            self.add(
                "attempts", cell_id=cell_id, attempt=1, worker_id=self.worker, group_size=1, ended_at="now",
                started_at="now", outcome="error" if error else "done", error=error,
            )  # fmt: skip
        if state == "done":
            self.add_result(model, cell, cell_id, progress, random)
        return cell_id

    def add_result(self, model, cell, cell_id, progress, random):
        source, target = (
            (cell["input_id"], cell[end], cell["layer"], cell["method"], model.k)
            for end in ("checkpoint_id", "target_id")
        )
        energy, tau, omega = _scores(source, progress, self.study.ties, self.study.vanishing)
        gate = _gates(self.study, cell, tau, random)
        self.add(
            "results", cell_id=cell_id, attempt=1, dictionary_id=self.dictionary(source),
            target_dictionary_id=self.dictionary(target), artifact_id=self.artifact, mlflow_run_id="none",
            engine="replay", parameters=model.parameters, k=model.k,
            **_measures(self.study, model, cell, progress, gate, random),
        )  # fmt: skip
        self.concepts.append(_binary(cell_id, gate, energy, tau, omega))

    def dictionary(self, key):
        if key not in self.dictionaries:
            site, random = (
                dict(zip(("input_id", "checkpoint_id", "layer"), key, strict=False)),
                _random(key[:3]),
            )
            twonn = None if random.random() < self.study.vanishing else key[4] * random.uniform(0.1, 0.55)
            self.add("sites", **site, module=f"layers.{key[2]}.mlp", twonn=twonn)
            self.dictionaries[key] = self.add(
                "dictionaries", **site, method=key[3], k=key[4], rank=key[4], iterations=50, converged=True,
                train_nmse=0.2, artifact_id=self.artifact,
            )  # fmt: skip
        return self.dictionaries[key]


@functools.lru_cache(maxsize=256)
def _scores(dictionary, progress, ties, vanishing):
    """Energy, τ and ω, which the cells of a dictionary share."""
    random, k = _random(dictionary), dictionary[-1]
    energy = np.arange(1, k + 1) ** -(0.6 + 0.4 * progress) * random.lognormal(0, 0.2, k)
    tau = energy * random.lognormal(0, 1, k) / 100
    omega = tau * random.random(k) ** 3
    scores = np.stack([energy, tau, omega])
    if ties:
        scores = np.ceil(scores * 512) / 512
    if random.random() < vanishing:
        scores[:, random.choice([0, 1, k // 2]) :] = random.choice([0, 1e-200, 5e-324])
    return scores


def _gates(study, cell, tau, random):
    level = {
        "reconstruction": 1.2,
        "fixed_head": 1.8,
        "downstream": -2.2,
        "transfer": -1.5,
        "task": 0.5,
        "fisher": -2.4,
    }[cell["objective"]]
    level += random.normal(0, 0.6) - 0.5 * np.log10(max(cell["penalty"], 1e-6) / 0.001)
    merit = np.log(np.maximum(tau, 1e-9))
    gate = 1 / (1 + np.exp(-4 * (level + 0.8 * (merit - merit.mean()) + random.normal(0, 0.8, len(tau)))))
    if study.ties:
        gate = np.round(gate * 2) / 2
    return np.minimum(gate, 0.5) if random.random() < study.empty else gate


def _measures(study, model, cell, progress, gate, random):
    causal, occupancy, depth = model.kind == "causal", gate.mean(), cell["layer"] / (max(model.layers) + 1)
    age = 1 if cell["objective"] == "transfer" else progress
    site = _random(cell["input_id"], cell["target_id"], cell["layer"])
    kl_mean = 0.15 * np.exp((1.2 if causal else -0.8) * age + depth + site.normal(0, 0.15))
    kl_mean *= (model.parameters / 1e8) ** (-0.2 if causal else 0.2)
    floor = {"svd": 0.12, "ica": 0.14, "nmf": 0.4}.get(cell["method"], 0.18)
    lost = (floor + 0.25 * (1 - occupancy) + 0.3 * (age - progress)) * random.lognormal(0, 0.15)
    kl = kl_mean * lost
    nmse = (1 - occupancy * (1 - 1.5 * floor)) * random.lognormal(0, 0.05)
    delta_ce = kl * random.normal(1, 0.5)
    damage = np.clip(round(delta_ce * 40 + random.normal(0, 3)) * 100 / 512, -100, 100)
    if study.ties:
        kl, occupancy, delta_ce, damage = (
            round(kl, 1),
            round(occupancy * 4) / 4,
            round(delta_ce, 1),
            round(damage),
        )
    if random.random() < study.zero_kl:
        kl = delta_ce = damage = nmse = 0
        kl_mean *= random.integers(2)
    recovered = 1 - kl / kl_mean if kl_mean else None
    entropy = 7 - 3.5 * age
    measures = {
        "soft_occupancy": occupancy, "live_occupancy": occupancy, "hard_occupancy": (gate > 0.5).mean(), "nmse": nmse, "kl": kl, "kl_se": kl * 0.08,
        "relative_kl": kl / entropy, "delta_ce": delta_ce, "accuracy_damage": damage, "kl_hard": kl * 1.05,
        "kl_full": kl_mean * floor, "kl_centred": kl * 0.9, "kl_shuffled": (kl + kl_mean) / 2, "kl_mean": kl_mean,
        "kl_zero": kl_mean * 1.6, "kl_recovered": recovered,
        "calibration_kl_recovered": recovered and 1 - (1 - recovered) * _random(cell).lognormal(-0.05, 0.1),
        "entropy": entropy, "cross_entropy": entropy + 0.1, "accuracy": 5 + 30 * age,
        "kl_quadratic": kl * (1 - 0.4 * min(lost, 1)), "kl_low": kl * 0.85, "kl_high": kl * 1.17,
        "kl_mean_low": kl_mean * 0.88, "kl_mean_high": kl_mean * 1.14,
        "kl_recovered_low": recovered and recovered - 0.1 * (1 - recovered),
        "kl_recovered_high": recovered and recovered + 0.1 * (1 - recovered),
        "shuffle_gap_low": kl_mean * 0.4 - kl * 0.4, "shuffle_gap_high": kl_mean * 0.6 - kl * 0.4,
    }  # fmt: skip
    if random.random() < study.vanishing:
        measures["kl"] = measures["nmse"] = 5e-324
    return {name: None if value is None else float(value) for name, value in measures.items()}


_TYPES = (">i8", ">i4", ">f8", ">f8", ">f8", ">f8")
_ROW = np.dtype(",".join([">i2", *(f">i4,{kind}" for kind in _TYPES)]))


def _binary(cell_id, gate, *scores):
    """Rows in COPY's binary format: the number of fields, then each field after its size."""
    rows = np.empty(len(gate), _ROW)
    rows["f0"] = len(_TYPES)
    for i, values in enumerate((cell_id, np.arange(len(gate)), gate, *scores)):
        rows[f"f{2 * i + 1}"], rows[f"f{2 * i + 2}"] = int(_TYPES[i][-1]), values
    return rows.tobytes()


def set_some_aside(engine):
    """Gives the view `set_aside_results` rows. Unlike real ones, these cells also stay in their grids."""
    with engine.begin() as connection:
        connection.exec_driver_sql("""
            INSERT INTO cdtrack.set_aside_cells (study_id, cell_id, model, checkpoint, step, method, condition_id, reason)
            SELECT study_id, cell_id, model, checkpoint, step, method, condition_id, 'dropped'
            FROM cdtrack.study_cells JOIN cdtrack.series_axes USING (series_id) WHERE checkpoint_rank = 1""")
