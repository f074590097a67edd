# A driver job, and a job for each worker:  scdimred submit multi_node.yaml
# The input and the output must be on storage that every node mounts.
input: atlas.h5ad
output: results/atlas
compute:
  cluster: slurm
  workers: 16           # jobs
  threads: 4            # in each
  driver_threads: 8     # for the steps after PCA
  memory: 16GB          # for each job
  walltime: 02:00:00    # workers are replaced at this age, and the driver requeues and resumes
  # queue: long
  # account: my-lab
  # interface: ib0
  # setup: [module load python]
steps:
  - filter_cells: {min_genes: 50}
  - filter_genes: {min_cells: 3}
  - normalize_total: {target_sum: 1e4}
  - log1p
  - highly_variable_genes: {n_top_genes: 2000}
  - pca: {n_comps: 30, scale: true}
  - kmeans: {n_clusters: 20}
