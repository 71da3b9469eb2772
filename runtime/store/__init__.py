"""What is kept on disk: manifests, bundles, golden cases, engines; and atomic writes."""
