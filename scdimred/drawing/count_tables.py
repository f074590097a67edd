"""Arranging a table of cells by class and cluster for a heatmap."""

import numpy as np
import pandas as pd


def along_diagonal(counts: pd.DataFrame) -> pd.DataFrame:
    """Sort the clusters (columns) by the label (row) that most of their cells have."""
    return counts.iloc[:, np.lexsort((-counts.max().to_numpy(), counts.to_numpy().argmax(axis=0)))]


def row_shares(counts: pd.DataFrame) -> np.ndarray:
    return counts.to_numpy() / counts.to_numpy().sum(axis=1, keepdims=True).clip(1)
