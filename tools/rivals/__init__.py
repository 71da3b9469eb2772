"""Other programs, each run in an environment of its own, and their figures."""
