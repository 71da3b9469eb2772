"""From a bundle to engines. Each builder is one file, and is imported on demand."""
