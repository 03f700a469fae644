"""The method: tensors in, numbers out.

Shapes use n for examples, m for the variants of an activation that are tried together, d for the
model's width, K for concepts, T for tokens and V for the vocabulary.
"""
