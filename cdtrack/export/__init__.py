"""Results as files: a study's tables, and a cell's arrays."""
