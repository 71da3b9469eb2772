"""Factor graphs and graphical models as inputs."""
