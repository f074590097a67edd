"""Normalising, scaling and regressing a Matrix, as deferred transforms."""
