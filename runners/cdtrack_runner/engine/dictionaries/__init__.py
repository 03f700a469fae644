"""Decomposing a site's activations into concepts."""
