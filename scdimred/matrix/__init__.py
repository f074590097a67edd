"""Blocks of rows, the sources they come from, and the lazy Matrix that transforms them."""
