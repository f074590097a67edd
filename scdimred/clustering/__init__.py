"""Clusters from embeddings and graphs. Knows nothing of AnnData."""
