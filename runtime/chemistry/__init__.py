"""From RDKit's molecules to graphs."""
