"""Each task's data, loss, baselines and recipes."""
