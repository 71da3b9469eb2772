"""Binary linear codes, and received words as inputs."""
