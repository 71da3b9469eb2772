"""The task of a user's module that is exported from examples of its own tensors."""
