"""PCA: truncated SVD after taking away the train mean."""

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Fit
from cdtrack_runner.engine.dictionaries.linalg import principal


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    mean = train.mean(0)
    _, atoms = principal(train, k, mean)
    return Fit(atoms, mean, atoms.T)
