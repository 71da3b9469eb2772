"""Labels for the variables of factor graphs, and MAP inference, with FGNN."""
