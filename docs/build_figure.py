"""Draws the README's figure from the result of `make demo`."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

import scdimred as sd

adata = sd.read(Path(sys.argv[1] if len(sys.argv) > 1 else "results/demo") / "run/result.zarr")
figure, axes = plt.subplots(1, 3, figsize=(13.5, 3.9), layout="constrained", width_ratios=(1, 1, 1.05))
sd.pl.umap(adata, color="leiden", legend_loc="on data", title="Clusters", size=14, ax=axes[0])
sd.pl.umap(adata, color="CD79A", title="CD79A, read from the store", size=14, ax=axes[1])
sd.pl.confusion(adata, "bulk_labels", "leiden", ax=axes[2])
axes[2].set(title="Cells by label and cluster", xlabel="cluster", ylabel="")
figure.savefig(Path(__file__).with_name("figure.png"), dpi=110)
