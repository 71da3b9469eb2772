"""A file that `graphkiln pack` wrote, served by the same library that C programs call."""
