# yaml-language-server: $schema=schema.json
# From a bulk table (a row for each sample, a Cancer column, log ratios) to a small gene panel and its scores.
input: expression.csv
output: results/bulk_panel
values: continuous # ratios are not counts, so nothing is normalised or logged
labels: Cancer
steps:
  - variance_threshold
  - rank_features: { method: fisher }
  - select_features: { method: forward, n_features: 3 }
  - cross_validate: { n_permutations: 99 } # repeats the selection in each fold, and with shuffled labels
