"""The serving half of each task."""
