# yaml-language-server: $schema=schema.json
# 36 runs that share their common steps, and give one table: results/sweep/scores.csv.
input: data.h5ad
output: results/sweep
labels: cell_type
steps:
  - filter_cells: { min_genes: 50 }
  - filter_genes: { min_cells: 3 }
  - normalize_total: { target_sum: 1e4 }
  - log1p
  - highly_variable_genes
  - pca: { scale: true, max_value: 10 }
  - neighbors
  - leiden
sweep:
  # input: [first.h5ad, second.h5ad]
  highly_variable_genes.n_top_genes: [1000, 2000, 3000]
  pca.n_comps: [20, 30, 50]
  leiden.resolution: [0.1, 0.25, 0.5, 1]
