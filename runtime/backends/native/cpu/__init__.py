"""graphkiln's own CPU kernels, and the networks written as programs for them."""
