# yaml-language-server: $schema=schema.json
# A panel of 20 genes that tells the cell types apart, and its score on cells that it was not chosen on.
input: data.h5ad
output: results/marker_panel
labels: cell_type
# donor: donor_id # hold out whole donors in every split
steps:
  - filter_cells: { min_genes: 50 }
  - filter_genes: { min_cells: 3 }
  - normalize_total: { target_sum: 1e4 }
  - log1p
  - rank_features: { method: fisher }
  - select_features:
      method: panel
      n_features: 20
      exclude: ["MALAT1*", "MT-*", "RPL*", "RPS*"]
      max_expression: 5 # the mean of log1p(counts per 10,000) in any cell type
      # keep: [CD3E, MS4A1]
      # min_detection: 0.2 # seen in a fifth of the cells of some type
      # max_total_expression: 1000 # the whole panel's counts per 10,000 in any type
      # gene_loss: 0.1 # the share of the probes that may fail
  - cross_validate # the same score, with the recall of each type
