"""Motion prediction, with FGNN."""
