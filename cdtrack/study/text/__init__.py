"""From a study's sources to its sampled passages."""
