"""Model repositories that `graphkiln triton` has written import `Served` from here, so this name must stay."""

from graphkiln.tools.triton.served import Served

__all__ = ["Served"]
