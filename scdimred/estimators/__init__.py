"""scikit-learn estimators for arrays, sparse matrices, DataFrames and the lazy X of `sd.read`."""

from .clusterer import Leiden
from .log_normalize import LogNormalize
from .pca import PCA
from .supervised import PanelSelector, RankSelector, SequentialSelector
from .variance_filter import VarianceFilter

__all__ = ["PCA", "Leiden", "LogNormalize", "PanelSelector", "RankSelector", "SequentialSelector", "VarianceFilter"]
