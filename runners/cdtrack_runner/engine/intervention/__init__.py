"""Reading a site's activations, and running the model on from changed ones."""
