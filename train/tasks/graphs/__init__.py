"""Classes and real targets for graphs and molecules, with PPGN."""
