"""Batches and splits, for any task."""
