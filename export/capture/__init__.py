"""From a PyTorch module to a program: it runs on a small item, and each operation is raised as it happens."""
