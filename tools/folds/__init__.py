"""`graphkiln train --cross-validate` with all ten folds on one GPU at once, for docs/ppgn-results.md."""
