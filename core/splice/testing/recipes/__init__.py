"""For each operator, the inputs and attributes on which providers tend to go wrong."""

from splice.testing.recipes import elementwise, layers, movement, tasks  # noqa: F401  They fill the table.
from splice.testing.recipes.draw import RECIPES, Constant, Draw, Variant

__all__ = ["RECIPES", "Constant", "Draw", "Variant"]
