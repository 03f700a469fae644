"""A random orthonormal basis about the train mean: the floor that any method must beat."""

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Fit


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    basis = torch.linalg.qr(torch.randn(train.shape[1], k, generator=generator, dtype=torch.float64)).Q.to(
        train
    )
    return Fit(basis.T, train.mean(0), basis)
