"""Transforms of a Matrix and the objects that fit them. Importing this registers every transform for stored results."""

from . import log_ratios, normalization, pearson, regression, scaling, tfidf, thresholds

__all__ = ["log_ratios", "normalization", "pearson", "regression", "scaling", "tfidf", "thresholds"]
