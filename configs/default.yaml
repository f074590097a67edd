# yaml-language-server: $schema=schema.json
# What `scdimred run DATA --out DIR --labels cell_type` does. Paths start from this file's folder.
input: data.h5ad
output: results/default
labels: cell_type # leave out if there are none; they only score the clusters
# batch: donor    # choose genes within batches, and cluster after Harmony
steps:
  # QC, filters, normalise, log, variable genes, PCA, neighbours, UMAP, Leiden and markers, suited to the data.
  # To change some of them, write for example `- defaults: {pca: {n_comps: 30}, umap: false}`.
  - defaults
