"""Graphs as inputs: the type, its encoding, and the tasks that take it."""
