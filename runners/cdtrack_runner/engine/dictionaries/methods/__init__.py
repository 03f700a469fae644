"""One module for each method that is fitted on a table, named as in `cdtrack.domain.catalogue.METHODS`.

A module has `fit(train, k, generator)`, which gives a `Fit` or an `Autoencoder`. A `Fit` without an encoder needs one of
- `encode(atoms, values)`: the codes (n, rank) of activations less the offset, for unit atoms in any order;
- `encoded_part(values)`: the part of them that non-negative least squares is to describe.

Another package's method is the same.
"""
