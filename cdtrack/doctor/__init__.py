"""What `cdtrack doctor` checks."""
