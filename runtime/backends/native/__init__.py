"""graphkiln's own kernels. They run a bundle's program."""
