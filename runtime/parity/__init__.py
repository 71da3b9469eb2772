"""Whether a backend answers as the original does."""
