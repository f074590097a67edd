"""Which genes set a group of cells apart, and how strongly a cell expresses a set of genes."""
