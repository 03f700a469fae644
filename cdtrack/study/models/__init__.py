"""From a study's models to checkpoints that cannot change."""
