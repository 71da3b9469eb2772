"""The program: one item's network as a list of typed operators, which every backend of ours translates."""
