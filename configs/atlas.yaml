# yaml-language-server: $schema=schema.json
# An atlas of many samples, with every step spelt out. Paths start from this file's folder.
input: atlas.zarr # or a glob such as "samples/*.h5ad", a list, or a sample sheet
output: results/atlas
labels: cell_type
batch: sample
seed: 0
compute: { memory: 16GB }
steps:
  - calculate_qc_metrics: { percent_top: null }
  - filter_genes: { min_cells: 10 }
  - subset: # outliers are judged within each sample
      by: sample
      obs:
        n_genes_by_counts: { min: 50 }
        log1p_total_counts: { mads: 5 }
  - normalize_total: { target_sum: 1e4 }
  - log1p
  - highly_variable_genes: { n_top_genes: 2000, batch_key: sample, min_batch_size: 20 }
  - pca: { n_comps: 50, scale: true, max_value: 10 }
  - harmony_integrate # over `batch`
  - neighbors: { use_rep: X_pca_harmony }
  - umap
  - leiden: { resolution: auto }
  - rank_genes_groups: { groupby: leiden, method: wilcoxon }
  - name_clusters: # into obs["cluster_name"]; or `markers: {B cell: [MS4A1, CD79A], T cell: [CD3D, CD3E]}`
      names: { 0: largest cluster }
  - aggregate: { by: [sample, cluster_name], func: sum } # pseudobulk counts, saved as aggregate.h5ad
