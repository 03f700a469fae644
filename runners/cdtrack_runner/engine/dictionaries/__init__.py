"""Decomposing a site's activations into concepts.

Start with `dictionary`: its `fit` calls one of the `methods`, which `registry` finds by name, and brings the result
into a common form. Sparse autoencoders have a form of their own in `autoencoder`, and `topk` trains them. `budget`
chooses K, the number of concepts. `linalg` and `nnls` are the methods' numerical tools.
"""
