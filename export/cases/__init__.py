"""The golden cases."""
