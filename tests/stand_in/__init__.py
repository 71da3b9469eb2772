"""A strict stand-in for a GPU and its libraries. It proves graphkiln's logic, not the real backends."""
