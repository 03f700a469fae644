"""Scoring a task's examples in the unchanged model. That gives one point of the task's curve over training."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels, task_examples
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import attention, hook, network, tails
from cdtrack_runner.engine.scoring import Scored, Scorer
from cdtrack_runner.engine.task_examples import TaskExample

# The most tokens in one forward pass. On a CPU, a larger batch would only add padding.
_CPU_TOKENS, _GPU_TOKENS = 512, 16_384


class Behaviours:
    """A checkpoint that is prepared to score any number of tasks.

    Candidates of several tokens form a tree (see `task_examples`). If the model allows it, each tree runs as one
    sequence, and otherwise each of its paths runs separately.
    """

    @torch.no_grad()
    def __init__(self, model: Any, kind: str) -> None:
        self._anatomy, self._kind = network.freeze(model, "residual"), kind
        self._tokens_at_once = _CPU_TOKENS if model.device.type == "cpu" else _GPU_TOKENS
        tree = _trial_tree().take(slice(None), model.device)
        probe = tree.at_target_alone()
        self._head = network.fastest_head(self._anatomy, probe, hook.final(self._anatomy, probe))
        kernels.adopt(model)
        self._runs_trees = kind == "causal" and self._can_run_trees(tree)

    def _can_run_trees(self, tree: Batch) -> bool:
        """Whether running each tree as one sequence gives the plain hook's output.

        If so, the model keeps our attention.
        """
        expected = hook.final(self._anatomy, tree)
        with attention.take_over(self._anatomy.model) as undo:
            # The tokens before the target run in a separate pass. A model that mixes tokens outside attention, such
            # as Mamba, then cannot pass this check by accident.
            if agrees := network.holds(
                lambda: network.close(self._final_of_tail(tree, tree.position), expected)
            ):
                undo.pop_all()
        return agrees

    def shrink(self) -> bool:
        """After running out of memory: compute less at once. False if that is not possible."""
        self._tokens_at_once //= 2
        return self._tokens_at_once > 0

    @torch.no_grad()
    def score(self, rows: Sequence[TaskExample], with_probabilities: bool) -> Scored:
        """Scores the rows in batches of similar length.

        Each field of the result is (n,), on the CPU, in the rows' order.
        """
        model, parts = self._anatomy.model, []
        lengths = [
            len(row.input_ids) + sum(len(tokens) - 1 for tokens in row.candidates or ()) for row in rows
        ]
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        for indices in self._by_length(order, lengths):
            [batch] = task_examples.batches({0: [rows[index] for index in indices]}, self._kind).values()
            batch = network.fitted_to(model, batch).take(slice(None), model.device)
            scorer = Scorer(self._head, batch, self._tokens_at_once)
            parts.append(scorer.judged(self._final(batch)[:, None], with_probabilities))
        original_order = torch.tensor(order).argsort()
        score, is_right, *difference = (
            torch.cat(values)[:, 0].cpu()[original_order]
            for values in zip(*parts, strict=True)
            if values[0] is not None
        )
        return Scored(require_finite(score, "the model's output"), is_right, *difference)

    def _by_length(self, order: Sequence[int], lengths: Sequence[int]) -> Iterator[list[int]]:
        """Cuts `order`, the rows' indices from the shortest row up, into batches that fit the token limit when padded."""
        batch: list[int] = []
        for index in order:
            if batch and (len(batch) + 1) * lengths[index] > self._tokens_at_once:
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _final(self, batch: Batch) -> Tensor:
        if self._runs_trees and batch.subtree_end is not None and tails.can_run(self._anatomy, batch):
            return self._final_of_tail(batch, torch.zeros_like(batch.position))
        return hook.final(self._anatomy, batch)

    def _final_of_tail(self, batch: Batch, start: Tensor) -> Tensor:
        tail = tails.Tail(self._anatomy, batch, start)
        with tail.attending():
            return hook.final(self._anatomy, tail.tokens)


def _trial_tree() -> Batch:
    """Two rows of different lengths whose candidates branch, in ids that any vocabulary has."""
    rows: list[Any] = [
        SimpleNamespace(
            input_ids=stem, target=len(stem) - 1, candidates=[[4, 2, 3], [3, 4, 2]], answers=1, answer_id=4, foil_id=3,
            counterfactual_ids=None, document=0, start=0, stop=0,
        )
        for stem in ([2, 3], [3, 4, 2])
    ]  # fmt: skip
    return task_examples.batches({0: rows}, "causal")[0]
