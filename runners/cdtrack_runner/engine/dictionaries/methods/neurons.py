"""No decomposition: each coordinate of the site's activation is a concept."""

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Fit


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    axes = torch.eye(train.shape[1]).to(train)
    return Fit(axes, torch.zeros_like(train[0]), axes, is_numbered=True)
