"""Clustering of embeddings and graphs, independent of AnnData."""
