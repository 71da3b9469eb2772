"""The task of a user's module that takes and gives tensors of its own choosing."""
