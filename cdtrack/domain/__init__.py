"""Plain values and rules that every other package shares. Nothing here imports the rest of cdtrack."""
