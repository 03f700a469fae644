"""A study's methods, and the autoencoders that it brings."""
