"""Metrics: one differentiable number for each example and variant, computed from the last block's output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels, tables
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.model.head import Anchor, in_pieces
from cdtrack_runner.engine.scoring import Scorer
from cdtrack_runner.engine.subject import Subject

# A function from a chunk's last-block output (measured rows, m, d) to (n, m). When masks are fitted, metrics that
# compare equal are computed in one call.
Metric = Callable[[Tensor, Chunk], Tensor]
# A function from a slice of a split's measured rows, and the last block's output at them, to (those rows, m).
AtPositions = Callable[[slice, Tensor], Tensor]


@dataclass(frozen=True)
class KL:
    """KL(p ‖ q) on one split. Its mean over the split's examples is the mean over all measured positions."""

    subject: Subject
    split: str

    def __post_init__(self) -> None:
        # Fills the cache of anchors now. In the middle of a step, autograd's graph would leave little memory for that.
        anchors(self.subject, self.split)

    def __call__(self, final: Tensor, chunk: Chunk) -> Tensor:
        head, anchor_at = self.subject.head, anchors(self.subject, self.split)
        return mean_over_positions(
            self.subject, lambda rows, part: head.kl(anchor_at(rows), part), final, chunk
        )


@dataclass(frozen=True)
class Score:
    """A task's score, as `scoring` defines it. On plain text it is the summed log-probability of the gold labels."""

    subject: Subject

    def __call__(self, final: Tensor, chunk: Chunk) -> Tensor:
        if chunk.split.examples.candidates is not None:
            return scorer(self.subject, chunk).score(final)
        head, gold, foils = self.subject.head, chunk.split.gold, chunk.split.foils

        def score_at(rows: slice, part: Tensor) -> Tensor:
            return head.score(part, gold[rows], None if foils is None else foils[rows])

        if foils is not None and head.output is not None:
            # Only two logits are computed for each position, so all positions fit in memory at once.
            scores = score_at(chunk.measured_rows, final)
        else:
            scores = _by_position(self.subject, score_at, final, chunk)
        return chunk.split.measured.sums(chunk.indices, scores)

    def clean(self, split: str) -> Tensor:
        """(n,): the scores when nothing is changed."""
        subject = self.subject

        @kernels.precision("float32")
        def compute() -> Tensor:
            chunks = subject.chunker.chunks(subject.splits[split])
            return torch.cat([self(subject.clean.final_of(chunk)[:, None], chunk)[:, 0] for chunk in chunks])

        return subject.once(("clean scores", split), compute)


def scorer(subject: Subject, chunk: Chunk) -> Scorer:
    most = subject.chunker.limits.logits
    return subject.once(("scorer", chunk, most), lambda: Scorer(subject.head, chunk.batch(), most))


def mean_over_positions(subject: Subject, function: AtPositions, final: Tensor, chunk: Chunk) -> Tensor:
    """(n, m), scaled so that every measured position of the split weighs alike."""
    return chunk.split.measured.shares(chunk.indices, _by_position(subject, function, final, chunk))


def _by_position(subject: Subject, function: AtPositions, final: Tensor, chunk: Chunk) -> Tensor:
    """(measured rows, m): `function` on a few rows at a time, since each row needs logits for the whole vocabulary."""
    first, size = chunk.measured_rows.start, max(1, subject.chunker.limits.logits // final.shape[1])
    return in_pieces(
        lambda rows, part: function(slice(first + rows.start, first + rows.stop), part),
        final,
        list(tables.pieces(len(final), size)),
    )


def anchors(subject: Subject, split: str) -> Callable[[slice | Tensor], Anchor]:
    """A function from some of the split's measured rows to their `Anchor`: what a KL needs of the clean prediction."""
    head, device = subject.head, subject.device
    if head.output is not None or subject.splits[split].examples.measured is None:
        table = anchor_table(subject, split)
        return lambda rows: table[rows].to(device)
    # Without a linear head an anchor is as large as the vocabulary, which is too much to keep for every token.
    final = subject.clean.final(split)
    return kernels.precision("float32")(lambda rows: head.anchor(tables.sent(final[rows], device)))


def anchor_table(subject: Subject, split: str) -> Anchor:
    """The anchors of all of the split's measured rows, computed once for each subject."""

    def compute() -> Anchor:
        pieces = subject.clean.final(split).split(subject.chunker.limits.logits)
        parts = (subject.head.anchor(piece.to(subject.device)) for piece in pieces)
        with kernels.precision("float32"):
            return Anchor(*subject.splits[split].concatenate([part.slope, part.level] for part in parts))

    return subject.once(("anchors", split), compute)
