"""Training on a CPU, with the colour classes of a pass's graphs laid end to end. Nothing is padded."""
