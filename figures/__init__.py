"""Scripts that make the manual's tables. They run from the checkout, and are not installed."""
