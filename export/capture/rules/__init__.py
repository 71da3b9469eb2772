"""Rules that translate PyTorch's basic operations into operators. PyTorch decomposes most others into these."""

from graphkiln.export.capture.rules import layouts, lookups, pointwise, products, reductions
from graphkiln.export.capture.rules.base import RULES

__all__ = ["RULES", "layouts", "lookups", "pointwise", "products", "reductions"]
