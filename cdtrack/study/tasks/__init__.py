"""From a study's tasks to the examples that each model reads."""
