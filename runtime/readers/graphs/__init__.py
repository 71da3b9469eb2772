"""One file a format. Every reader yields Records, and raises InputError with the place."""
