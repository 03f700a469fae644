"""Spherical k-means as a method of cdtrack: each activation is described by the one atom that is nearest to it."""

import torch

from cdtrack_runner import Fit


def fit(train, k, generator):
    mean = train.mean(0)
    values = train - mean
    atoms = values[torch.randperm(len(values), generator=generator)[:k]]
    for _ in range(20):
        atoms = encode(torch.nn.functional.normalize(atoms), values).T @ values
    return Fit(atoms, mean)


def encode(atoms, values):
    lengths, nearest = (values @ atoms.T).max(1, keepdim=True)
    return values.new_zeros(len(values), len(atoms)).scatter(1, nearest, lengths)
