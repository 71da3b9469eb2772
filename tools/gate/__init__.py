"""Release checks: the reports of `verify` and `compare`, the thresholds of `evaluate`, and the pytest plugin."""
