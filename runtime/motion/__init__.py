"""Skeletal motion as input."""
