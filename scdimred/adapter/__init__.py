"""AnnData to Matrix and back. The only user of anndata's private API."""
