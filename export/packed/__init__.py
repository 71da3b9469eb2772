"""`pack`: a bundle as one file, for libgraphkiln."""
