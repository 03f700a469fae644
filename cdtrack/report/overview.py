"""How far a study has come, and what the findings about plain text rest on."""

import math
from dataclasses import dataclass

from cdtrack.report.snapshot import LabelledCondition, Result, StudyScope

STATES = ("done", "running", "pending", "paused", "cancelled", "failed", "retracted")

PROGRESS = """
    SELECT task, model, CASE WHEN cell_id IN (SELECT cell_id FROM cdtrack.retractions) AND state = 'done' THEN 'retracted' ELSE state END AS state,
           count(*) AS cells
    FROM cdtrack.cell_status
    WHERE {scope}
    GROUP BY 1, 2, 3
    ORDER BY 1, 2, 3
"""

SEARCHES = """
    SELECT model, stage, jsonb_path_exists(plan, '$.tasks[*].concept_inputs.*') AS seeks_concepts FROM cdtrack.searches
    WHERE study_id = (SELECT id FROM cdtrack.studies WHERE name = {study}) AND stage IS NOT NULL
    ORDER BY model
"""

AXES = """
    SELECT model, max(checkpoint_rank) + 1 AS checkpoints, max(layer_rank) + 1 AS layers,
           count(DISTINCT method) AS methods, count(DISTINCT objective) AS objectives,
           count(DISTINCT seed) AS seeds
    FROM cdtrack.cell_status
    WHERE {scope} AND kind = 'concepts' AND untrained_seed IS NULL
    GROUP BY model
    ORDER BY model
"""

CHECKPOINTS = """
    SELECT DISTINCT model, checkpoint_rank, checkpoint
    FROM cdtrack.cell_status
    WHERE {scope} AND kind = 'concepts' AND untrained_seed IS NULL
    ORDER BY model, checkpoint_rank
"""


WARNINGS = """
    SELECT model, kind, message
    FROM cdtrack.study_warnings
    WHERE {scope}
    ORDER BY kind IN ('retracted', 'leak') DESC, kind, model
"""

EFFECTS = """
    SELECT count(kl_recovered) AS with_effect, count(kl_closed) AS with_error
    FROM cdtrack.cell_results
    WHERE {scope}
"""


@dataclass(frozen=True)
class Progress:
    """Of a whole study, or of a part of it."""

    states: Result
    searches: Result  # those that will add more cells

    @property
    def cells(self) -> dict[str, int]:
        counts = {state: sum(self.states.where(state=state).values("cells")) for state in STATES}
        return {state: count for state, count in counts.items() if count}

    @property
    def planned(self) -> int:
        return sum(self.cells.values())

    @property
    def done(self) -> int:
        return self.cells.get("done", 0)

    @property
    def is_stuck(self) -> bool:
        """Whether a search has nothing left to wait for but failed cells."""
        return bool(self.searches.rows) and self.cells.keys() - {"done", "retracted"} == {"failed"}

    def is_finished(self, task: str, model: str) -> bool:
        states = self.states.where(task=task, model=model).distinct("state")
        return model not in self.searches.values("model") and states == ["done"]


@dataclass(frozen=True)
class Grid:
    condition: LabelledCondition
    penalty: float | None
    progress: Progress
    axes: list[str]
    queries: list[str]
    warnings: list[str]
    has_effect: bool  # whether any site has one above the noise floor
    keeps_error: bool

    @property
    def claim_to_open(self) -> tuple[int, float]:
        """The page opens at the penalty with most cells done, and among equals at the nearest to the default."""
        return self.progress.done, -abs(math.log10(max(self.penalty or 0, 1e-12) / 0.001))


def progress(scope: StudyScope) -> Progress:
    return Progress(scope.query(PROGRESS), scope.query(SEARCHES))


def models(scope: StudyScope) -> list[str]:
    """In the order of the page's menu, which opens at the first. Those without a result come last."""
    begun = progress(scope).states.where(state="done").distinct("model")
    return sorted(scope.models(), key=lambda model: model not in begun)


def read(scope: StudyScope) -> Grid:
    cells, sizes = progress(scope), scope.query(AXES)
    doubts, effects = scope.whole().query(WARNINGS), scope.query(EFFECTS)
    return Grid(
        scope.condition,
        scope.penalty,
        cells,
        _axes(sizes),
        [result.sql for result in (cells.states, sizes, doubts, effects) if result.rows],
        [f"{row['model']}: {row['message']}" for row in doubts.rows],
        bool(effects.rows[0]["with_effect"]),
        bool(effects.rows[0]["with_error"]),
    )


def checkpoint_labels(scope: StudyScope) -> dict[str, list[str]]:
    planned = scope.query(CHECKPOINTS)
    return {model: planned.where(model=model).values("checkpoint") for model in planned.distinct("model")}


def _axes(models: Result) -> list[str]:
    if not models.rows:
        return []
    nouns = ("checkpoint", "layer", "method", "objective", "seed")
    sizes = {"model": [len(models.rows)]} | {noun: models.values(f"{noun}s") for noun in nouns}
    return [_span(min(counts), max(counts), noun) for noun, counts in sizes.items()]


def _span(least: int, most: int, noun: str) -> str:
    return f"{f'{least} to ' * (least < most)}{most} {noun}{'s' * (most > 1)}"
