"""Checks of stored files, for `enqueue`, `doctor` and workers alike."""
