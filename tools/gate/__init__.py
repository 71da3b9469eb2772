"""The release gate: what `verify` compares with, its reports, thresholds, and the pytest plugin."""
