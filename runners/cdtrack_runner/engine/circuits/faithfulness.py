"""How much of a task's score circuits keep, with their gates at 0 or 1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cdtrack_runner.engine.circuits.passes import HookedPass
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.scoring import Scorer

RANDOM_CIRCUITS = 32


@dataclass(frozen=True)
class RowScores:
    """How some rows come out under one circuit. Each field is (n,)."""

    score: Tensor
    is_right: Tensor

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())


def outcomes(subject: CircuitSubject, batch: Batch, circuits: Tensor) -> list[RowScores]:
    """`circuits` is (m, C), and true for the components that are kept."""

    def measure(run: HookedPass, scorer: Scorer) -> Tensor:
        judged = scorer.judged(torch.stack([run.gated(gates) for gates in on_device], 1))
        return torch.stack([judged.score, judged.is_right.to(judged.score)], -1)

    on_device = circuits.to(subject.device, torch.float32)
    return [RowScores(*table.T) for table in subject.table("measuring circuits", batch, measure).unbind(1)]


@dataclass(frozen=True)
class CleanAndEmpty:
    """A split's outcomes with every component kept, and with none. Faithfulness runs from 1 to 0 between them."""

    clean: RowScores
    empty: RowScores
    groups: Tensor

    @staticmethod
    def of(subject: CircuitSubject, batch: Batch) -> "CleanAndEmpty":
        all_and_none = torch.tensor([[True], [False]]).expand(-1, len(subject.components))
        clean, empty = outcomes(subject, batch, all_and_none)
        return CleanAndEmpty(clean, empty, batch.document)

    @property
    def clean_less_empty(self) -> Tensor:
        """(n,): what all components together add to each row's score."""
        return self.clean.score - self.empty.score

    @property
    def is_clearly_positive(self) -> bool:
        return bool(
            self.clean_less_empty.mean() > 0 and intervals.is_clear(self.clean_less_empty, self.groups)
        )

    def faithfulness(self, outcome: RowScores) -> float | None:
        return self.share(float((outcome.score - self.empty.score).mean()))

    def share(self, gain: float) -> float | None:
        """None unless the components clearly raise the score."""
        return gain / float(self.clean_less_empty.mean()) if self.is_clearly_positive else None


def on_test(
    subject: CircuitSubject, test: CleanAndEmpty, circuit: Tensor, rows_for_random: Tensor, seed: int
) -> dict[str, float | None]:
    """A circuit (C,) beside its complement, and beside random circuits of its size, which are run on fewer rows."""
    batch = subject.splits["test"]
    own, complement = outcomes(subject, batch, torch.stack([circuit, ~circuit]))
    generator = torch.Generator().manual_seed(seed)
    shuffled = torch.stack(
        [circuit[torch.randperm(len(circuit), generator=generator)] for _ in range(RANDOM_CIRCUITS)]
    )
    rivals = outcomes(subject, batch.take(rows_for_random, torch.device("cpu")), shuffled)
    gains = torch.stack([(rival.score - test.empty.score[rows_for_random]).mean() for rival in rivals])
    interval = intervals.ratio_interval(
        "faithfulness", own.score - test.empty.score, test.clean_less_empty, test.groups, seed
    )
    return {
        "logit_diff": float(own.score.mean()),
        "accuracy": own.accuracy,
        "faithfulness": test.faithfulness(own),
        **(interval if test.is_clearly_positive else dict.fromkeys(interval)),
        "faithfulness_without": test.faithfulness(complement),
        "faithfulness_random": test.share(float(gains.mean())),
        "faithfulness_random_sd": test.share(float(gains.std())),
    }
