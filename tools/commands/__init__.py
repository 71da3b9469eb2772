"""The commands. Each imports PyTorch only when it runs, so that the others start fast and work without it."""
