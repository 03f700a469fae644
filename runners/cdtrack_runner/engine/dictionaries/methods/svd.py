"""Truncated SVD, not centred."""

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Fit
from cdtrack_runner.engine.dictionaries.linalg import principal


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    _, atoms = principal(train, k)
    return Fit(atoms, torch.zeros_like(train[0]), atoms.T)
