"""Study file -> passages, checkpoints, cells."""
