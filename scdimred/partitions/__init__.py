"""Embeddings and graphs in partitions, in memory or in scratch, and the tasks that work on them."""
