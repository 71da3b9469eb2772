"""A rule for each of PyTorch's basic operations that raises. Its own decompositions bring most others to these."""

from graphkiln.export.capture.rules import layouts, lookups, pointwise, products, reductions
from graphkiln.export.capture.rules.base import RULES

__all__ = ["RULES", "layouts", "lookups", "pointwise", "products", "reductions"]
