"""The best assignment of a graphical model, with no network."""
