"""The classifiers that score a set of genes, and their predictions for held-out cells."""
