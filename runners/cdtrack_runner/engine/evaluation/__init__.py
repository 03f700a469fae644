"""Measuring what a mask preserves, and describing concepts."""
