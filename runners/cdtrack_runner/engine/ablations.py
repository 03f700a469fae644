"""Ablations: what stands in for an activation, or for a concept's code, that is taken away."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.examples import COUNTERFACTUAL, MEAN, SPLITS, ZERO, counterfactual_of
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject
from cdtrack_runner.engine.tables import sent


class Ablation(Hashable, Protocol):
    def values(self, site: Site, split: str, rows: slice) -> Tensor:
        """(rows, d): what replaces the whole activation, at some of the split's changed rows."""

    def codes(self, decoder: Decoder) -> Tensor:
        """(K,): what replaces the decoder's code of a concept whose gate is closed."""


@dataclass(frozen=True)
class ZeroAblation:
    like: Tensor = field(compare=False)  # (d,): any vector of the activations' type and device

    def values(self, site: Site, split: str, rows: slice) -> Tensor:
        return torch.zeros_like(self.like).expand(rows.stop - rows.start, -1)

    def codes(self, decoder: Decoder) -> Tensor:
        return decoder.matrix.new_zeros(len(decoder.matrix))


@dataclass(frozen=True, eq=False)
class MeanAblation:
    """The mean over the train split."""

    means: Mapping[Site, Tensor]  # each (d,)

    @staticmethod
    def of(subject: Subject, *sites: Site) -> "MeanAblation":
        return MeanAblation({site: subject.clean.at(site, "train").mean(0) for site in sites})

    def values(self, site: Site, split: str, rows: slice) -> Tensor:
        return self.means[site].expand(rows.stop - rows.start, -1)

    def codes(self, decoder: Decoder) -> Tensor:
        return decoder.means


@dataclass(frozen=True, eq=False)
class CounterfactualAblation:
    """What the model computes at the same position of each example's counterfactual prompt."""

    activations: Mapping[tuple[Site, str], Tensor]  # by site and split
    device: torch.device

    def values(self, site: Site, split: str, rows: slice) -> Tensor:
        return sent(self.activations[site, split][rows], self.device)

    def codes(self, decoder: Decoder) -> Tensor:
        """Zero, since the decoder's codes are already each prompt's less its counterfactual's."""
        return decoder.matrix.new_zeros(len(decoder.matrix))


def baseline(subject: Subject, *sites: Site) -> Ablation:
    """The ablation that masks are compared with: the counterfactual if the task uses it, and otherwise the train mean.

    It is the mean under the paper's rule too, although a closed gate gives zero there.
    """
    if subject.ablation != COUNTERFACTUAL:
        return MeanAblation.of(subject, *sites)
    tables = {
        (site, split): subject.clean.at(site, counterfactual_of(split)) for site in sites for split in SPLITS
    }
    return CounterfactualAblation(tables, subject.device)


def to_encode(subject: Subject, site: Site) -> dict[str, Tensor]:
    """The further activations that a dictionary must encode for a task, by name: the train mean and any counterfactuals."""
    if subject.ablation == ZERO:
        return {}
    others = {name: subject.clean.at(site, name) for name in subject.splits if name not in SPLITS}
    return others | {MEAN: subject.clean.at(site, "train").mean(0, keepdim=True)}
