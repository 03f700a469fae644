"""Runs and files in MLflow."""
