"""Conversion between AnnData and Matrix. No other folder uses anndata's private API."""
