"""`graphkiln train --cross-validate` without its overheads or its checkpoints, for docs/ppgn-results.md."""
