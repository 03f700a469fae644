"""Loading a model, and finding its blocks, sites and head."""
