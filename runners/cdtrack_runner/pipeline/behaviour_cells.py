"""Cells of the kind `behaviour`. Each scores all of a task's rows in one unchanged checkpoint.

That gives one point of the task's curve over training.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdtrack.domain.cells import CellDefinition, TableResult
from cdtrack_runner.engine import task_examples
from cdtrack_runner.engine.behaviour import Behaviours
from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.pipeline.group import Group
from cdtrack_runner.pipeline.inputs import TokenizedInput
from cdtrack_runner.pipeline.model_cache import ModelCache
from cdtrack_runner.pipeline.store import ResultStore

# The bootstrap's seed. It is fixed, since a curve uses all of a task's rows, whatever seeds the study has.
_SEED = 0


class BehaviourCells:
    """Computes a group of these cells. They are all at one checkpoint, and each is for another task."""

    def __init__(self, group: Group, store: ResultStore, model_cache: ModelCache) -> None:
        self._group, self._inputs, self._model_cache = group, store.inputs.store, model_cache
        # A few rows of the first task, on which loading measures what rounding the weights does.
        self._probe: TokenizedInput | None = None

    def run(self) -> None:
        self._group.finish_one_by_one(self._result)

    def _result(self, cell: CellDefinition) -> TableResult:
        """Scores the task a page of rows at a time, so that only a few numbers for each row stay in memory."""
        pages = [self._score(cell, rows) for rows in self._inputs.task_pages(cell.input_id)]
        columns = {name: torch.cat([page[name] for page in pages]) for name in pages[0]}
        return TableResult({"behaviour_results": [_summary(**columns)]})

    def _score(self, cell: CellDefinition, rows: Sequence[Any]) -> dict[str, Tensor]:
        definition = self._inputs.definition(cell.input_id)
        if self._probe is None:
            batches = task_examples.batches({"test": rows[:64]}, definition.kind)
            self._probe = TokenizedInput(cell.input_id, definition, batches, ())

        def score(behaviours: Behaviours) -> dict[str, Tensor]:
            scored = behaviours.score(rows, with_probabilities=not definition.scores_sentences)
            return {name: values.double() for name, values in scored._asdict().items() if values is not None}

        return self._model_cache.score(cell.target_id, self._probe, score) | {
            "group": torch.tensor([row.document for row in rows]),
            "is_test": torch.tensor([row.split == "test" for row in rows]),
            "chance": torch.tensor([_chance(row) for row in rows], dtype=torch.float64),
        }


def _chance(row: Any) -> float:
    """The probability that a random candidate is an answer. 0 without foils, where any token may be predicted."""
    return 0 if row.foil_id is None else row.answers / (len(row.candidates) if row.candidates else 2)


def _summary(
    score: Tensor,
    is_right: Tensor,
    group: Tensor,
    is_test: Tensor,
    chance: Tensor,
    probability_diff: Tensor | None = None,
) -> dict[str, Any]:
    # The search for the step at which a behaviour forms leaves out the test rows. It uses them only if there are no
    # others, as can happen in a task whose rows are all one group.
    searched = ~is_test if not is_test.all() else is_test
    return {
        "n": len(score),
        "accuracy": float(is_right.mean()),
        **intervals.share_interval("accuracy", is_right, group),
        "chance": float(chance.mean()),
        "logit_diff": float(score.mean()),
        **intervals.mean_interval("logit_diff", score, group, _SEED, long_tail=False),
        "probability_diff": None if probability_diff is None else float(probability_diff.mean()),
        "search_accuracy": float(is_right[searched].mean()),
        **intervals.share_interval("search_accuracy", is_right[searched], group[searched]),
        "accuracy_resamples": intervals.resampled_means(is_right, group, _SEED),
        "scores": score.tolist(),
        "are_right": is_right.bool().tolist(),
        "probability_diffs": None if probability_diff is None else probability_diff.tolist(),
    }
