"""graphkiln's own kernels. They run a network's list of steps."""
