"""NMF of the activation's positive and negative parts side by side, so that neither is lost."""

from dataclasses import replace

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Fit
from cdtrack_runner.engine.dictionaries.methods import nmf


def encoded_part(activations: Tensor) -> Tensor:
    return torch.cat([activations, -activations], 1).clamp_min(0)


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    halves = nmf.fit(encoded_part(train), k, generator)
    positive, negative = halves.atoms.chunk(2, 1)
    return replace(halves, atoms=positive - negative, offset=torch.zeros_like(train[0]), basis=halves.atoms)
