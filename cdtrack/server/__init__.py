"""What cdtrack serves over HTTP: the dashboard, and MLflow's UI behind the same guard."""
