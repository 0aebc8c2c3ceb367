"""How NumPy's functions become operations of a graph."""

from chainprob._jit.rules import arithmetic, moves, products, writes
from chainprob._jit.rules.table import RULES

__all__ = ["RULES", "arithmetic", "moves", "products", "writes"]
