"""Engine builders, one file each, imported on demand."""
