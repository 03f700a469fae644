"""What a mask is fitted to, and how the losses of many masks share a pass."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.metrics import Metric
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

# From m variants of a calibration chunk's activations, (changed rows, m, d), to its examples' losses, (n, m).
Loss = Callable[[Tensor, Chunk], Tensor]


@dataclass(frozen=True, eq=False)
class SiteLoss(ABC):
    """A loss at one site.

    Losses of the same subclass can be `joined` into one call, so that more masks add few operations to a step.
    """

    subject: Subject
    site: Site

    @classmethod
    @abstractmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        """One loss for m variants, where variant i belongs to `losses[i]`. The losses are sorted by site."""

    def __call__(self, variants: Tensor, chunk: Chunk) -> Tensor:
        return self.joined([self] * variants.shape[1])(variants, chunk)


def by_site(losses: Sequence[SiteLoss], variants: Tensor) -> dict[Site, Tensor]:
    """Divides the variants of a joined loss among their sites."""
    counts = Counter(loss.site for loss in losses)
    return dict(zip(counts, variants.split(list(counts.values()), 1), strict=True))


def differences(losses: Sequence[SiteLoss], variants: Tensor, chunk: Chunk) -> Tensor:
    """Each variant of a joined loss, less the clean activation at its site."""
    sites = [loss.site for loss in losses]
    clean = {site: losses[0].subject.clean.at_chunk(site, chunk) for site in set(sites)}
    return variants - torch.stack([clean[site] for site in sites], 1)


@dataclass(frozen=True, eq=False)
class ThroughNetwork(SiteLoss):
    """Runs the model on from the changed activation, and takes a metric of the outcome."""

    metric: Metric

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        subject, metrics = losses[0].subject, list(dict.fromkeys(loss.metric for loss in losses))
        metric_of_variant = [metrics.index(loss.metric) for loss in losses]
        by_metric = torch.tensor(metric_of_variant).argsort(stable=True).to(subject.device)
        original_order = by_metric.argsort()
        counts = [metric_of_variant.count(index) for index in range(len(metrics))]

        def loss(variants: Tensor, chunk: Chunk) -> Tensor:
            final = subject.resume_apart(chunk, by_site(losses, variants))
            if len(metrics) == 1:
                return metrics[0](final, chunk)
            parts = final.index_select(1, by_metric).split(counts, 1)
            values = [metric(part, chunk) for metric, part in zip(metrics, parts, strict=True)]
            return torch.cat(values, 1).index_select(1, original_order)

        return loss
