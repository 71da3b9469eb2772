"""What the Weisfeiler-Lehman tests and the networks can tell apart."""
