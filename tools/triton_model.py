"""The name by which the model repositories that releases have written import `Served`."""

from graphkiln.tools.triton.served import Served

__all__ = ["Served"]
