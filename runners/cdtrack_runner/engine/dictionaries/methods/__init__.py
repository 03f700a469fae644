"""One module for each method, named as in `cdtrack.domain.catalogue.METHODS`.

A module has `fit(train, k, generator) -> Fit`. If its codes are non-negative least squares, it also has
`encoded_part(activations)`: the part of an activation that the codes describe.
"""
