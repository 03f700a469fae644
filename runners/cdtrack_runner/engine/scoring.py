"""A task's score for each example: the log of the answers' total probability, less that of the foils'.

With one token on each side this is the logit difference. Without foils it is the answers' log-probability. To save
time, logits are computed only for the candidates' tokens, except at positions where the softmax's normaliser does
not cancel between answers and foils.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine.examples import NO_TOKEN, Batch
from cdtrack_runner.engine.model.head import Head


class Scored(NamedTuple):
    """Each is (n, m)."""

    score: Tensor
    # With foils: whether the likeliest candidate is an answer. Without: whether greedy decoding gives a whole answer.
    is_right: Tensor
    probability_diff: Tensor | None = None  # the answers' total probability less the foils'


class Scorer:
    """Scores one batch. Its methods take `final`, the last block's output, as (measured rows, m, d)."""

    def __init__(self, head: Head, batch: Batch, logits_at_once: int = 256) -> None:
        self._head, self._logits_at_once, self._has_foil = head, logits_at_once, batch.has_foil
        candidates, predicted_at, answers = batch.all_candidates()
        self._is_token = candidates != NO_TOKEN
        is_first = torch.arange(candidates.shape[1], device=answers.device) < answers[:, None]
        self._is_answer, self._is_foil = is_first, self._is_token[..., 0] & ~is_first
        # Every token of every candidate, with the measured row that predicts it.
        self._places = self._is_token.nonzero(as_tuple=True)
        self._tokens = candidates[self._places]
        is_measured = batch.is_measured()
        row_of_position = is_measured.flatten().cumsum(0).view_as(is_measured) - 1
        self._rows = row_of_position[self._places[0], predicted_at[self._places]]
        self._all_rows = torch.arange(int(is_measured.sum()), device=answers.device)
        # All candidates begin at the target, so its normaliser cancels between answers and foils.
        is_later = is_measured & ~batch.with_target(torch.zeros_like(is_measured), is_measured.new_ones(()))
        self._uncancelled_rows = row_of_position[is_later] if batch.has_foil else self._all_rows

    def score(self, final: Tensor) -> Tensor:
        """(n, m), differentiable."""
        return self._score(self._log_probabilities(self._head.features(final), self._uncancelled_rows))

    @torch.no_grad()
    def judged(self, final: Tensor, with_probabilities: bool = False) -> Scored:
        """The score and whether each example is right, without gradients."""
        features = self._head.features(final)
        rows = self._all_rows if with_probabilities else self._uncancelled_rows
        log_p = self._log_probabilities(features, rows)
        of_answers, of_foils = (self._only(log_p, side) for side in (self._is_answer, self._is_foil))
        is_right = of_answers.amax(1) > of_foils.amax(1) if self._has_foil else self._is_greedy(features)
        difference = of_answers.exp().sum(1) - of_foils.exp().sum(1) if with_probabilities else None
        return Scored(self._score(log_p), is_right, difference)

    def _log_probabilities(self, features: Tensor, normalised_rows: Tensor) -> Tensor:
        """(n, candidates, m). At the rows that are not normalised, logits stand for log-probabilities."""
        values = self._head.logits_of(features, self._rows, self._tokens)
        if len(normalised_rows):
            parts = [self._head.log_partition(part) for part in self._pieces(features[normalised_rows])]
            normalisers = features.new_zeros(features.shape[:2]).index_put(
                (normalised_rows,), torch.cat(parts)
            )
            values = values - normalisers[self._rows]
        return self._by_candidate(values)

    def _is_greedy(self, features: Tensor) -> Tensor:
        likeliest = torch.cat([self._head.likeliest(part) for part in self._pieces(features)])
        misses = self._by_candidate((likeliest[self._rows] != self._tokens[:, None]).to(features))
        return ((misses == 0) & self._is_answer[..., None]).any(1)

    def _pieces(self, features: Tensor) -> tuple[Tensor, ...]:
        return features.split(max(1, self._logits_at_once // features.shape[1]))

    def _by_candidate(self, values: Tensor) -> Tensor:
        """Sums (tokens, m) to (n, candidates, m)."""
        return values.new_zeros(*self._is_token.shape, values.shape[1]).index_put(self._places, values).sum(2)

    def _score(self, log_p: Tensor) -> Tensor:
        of_answers = self._only(log_p, self._is_answer).logsumexp(1)
        return of_answers - self._only(log_p, self._is_foil).logsumexp(1) if self._has_foil else of_answers

    @staticmethod
    def _only(log_p: Tensor, chosen: Tensor) -> Tensor:
        return log_p.masked_fill(~chosen[..., None], -torch.inf)
