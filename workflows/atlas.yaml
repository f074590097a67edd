# One config for the laptop and the cluster. Every example here starts from it.
input: atlas.h5ad
output: results/atlas
steps:
  - filter_cells: {min_genes: 50}
  - filter_genes: {min_cells: 3}
  - normalize_total: {target_sum: 1e4}
  - log1p
  - highly_variable_genes: {n_top_genes: 2000}
  - pca: {n_comps: 30, scale: true}
  - kmeans: {n_clusters: 20}
