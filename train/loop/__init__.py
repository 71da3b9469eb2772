"""The one training loop, with its optimisers, its state and its processes."""
