# The job behind the sizing figures:
#   python benchmarks/simulate_atlas.py small.zarr
#   python benchmarks/tile_store.py small.zarr huge.zarr --cells 63500000
#   scdimred run benchmarks/terabyte.yaml --set input=huge.zarr --set output=results/huge
input: huge.zarr
output: results/huge
labels: cell_type
compute: { memory: 4GB }
steps:
  - filter_cells: { min_genes: 200 }
  - filter_genes: { min_cells: 3 }
  - normalize_total: { target_sum: 1e4 }
  - log1p
  - highly_variable_genes: { n_top_genes: 2000 }
  - pca: { n_comps: 50, scale: true, max_value: 10 }
  - kmeans: { n_clusters: 32 }
