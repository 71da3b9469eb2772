"""`make gpu-check` and `graphkiln doctor --check-gpu`: a short test of every backend on this GPU."""
