"""What a GPU machine runs."""
