"""One module for each method that is fitted on a table of activations, named as in `cdtrack.domain.catalogue.METHODS`.

`pca` is the simplest example. A module has `fit(train, k, generator)`, which returns a `Fit` or an `Autoencoder`.
If its `Fit` has no linear encoder, the module also needs one of these functions, whose `values` are activations
less the offset:

- `encode(atoms, values)` returns the codes (n, rank). The atoms have unit length, and may come in any order.
- `encoded_part(values)` returns what the codes are to reconstruct, such as the positive part. Non-negative least
  squares then finds the codes.

A plug-in method from another package has the same interface.
"""
