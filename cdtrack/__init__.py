"""Track when a language model's concepts become sufficient during training."""
