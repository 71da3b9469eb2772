"""Tasks on factor graphs."""
