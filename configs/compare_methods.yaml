# yaml-language-server: $schema=schema.json
# What does each reduction keep of the cell types? One table, with all genes and random genes as the two controls.
input: data.h5ad
output: results/compare_methods
labels: cell_type
# donor: donor_id # hold out whole donors in every split
steps:
  - filter_cells: { min_genes: 50 }
  - filter_genes: { min_cells: 3 }
  - normalize_total: { target_sum: 1e4 }
  - log1p
  - compare:
      methods: [all, variance, highly_variable, fisher, mutual_info, mrmr, forward, panel, pca, random]
      n_features: [10, 20, 50]
