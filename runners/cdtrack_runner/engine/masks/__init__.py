"""Choosing the concepts that preserve a target."""
