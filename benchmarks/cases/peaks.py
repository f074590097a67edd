"""The default run on 200,000 simulated peaks in 15 cell types, within a budget of 2 GB."""

from tempfile import TemporaryDirectory

from harness import contender

CELLS = 20_000
PEAKS, TYPES, MEDIAN_DEPTH = 200_000, 15, 4000


def prepare(data, work):
    """Simulate as many cells as `data` has. Types differ in 4% of the peaks, and their three lineages in 8%."""
    import anndata as ad
    import numpy as np
    import scipy.sparse as sp

    if not (path := work / f"{data.stem}-peaks.h5ad").exists():
        rng, n_cells = np.random.default_rng(0), ad.read_h5ad(data, backed="r").n_obs

        def changes(count, share):
            return np.where(rng.random((count, PEAKS)) < share, rng.lognormal(0, 1.5, (count, PEAKS)), 1)

        rates = rng.lognormal(0, 1.2, PEAKS) * changes(3, 0.08)[np.arange(TYPES) % 3] * changes(TYPES, 0.04)
        rates /= rates.sum(axis=1, keepdims=True)
        types, depths = rng.integers(TYPES, size=n_cells), rng.lognormal(np.log(MEDIAN_DEPTH), 0.7, n_cells).astype(int)
        indices = np.empty(depths.sum(), np.int32)
        for kind, own in enumerate(rates):
            entries = np.repeat(types == kind, depths)
            indices[entries] = rng.choice(PEAKS, entries.sum(), p=own)
        counts = sp.csr_matrix((np.ones(len(indices), "f4"), indices, np.r_[0, depths.cumsum()]), (n_cells, PEAKS))
        counts.sum_duplicates()
        adata = ad.AnnData(counts, {"cell_type": types.astype(str)})
        adata.var_names = [f"chr1:{1000 * peak}-{1000 * peak + 500}" for peak in range(PEAKS)]
        adata.write_h5ad(path)
    return path


@contender("scdimred", warm_up=False)
def ours(data, clock):
    import scdimred as sd

    with TemporaryDirectory() as folder, clock("default run"):
        obs = sd.run({"input": data, "output": f"{folder}/run", "compute": {"memory": "2GB"}}).obs
    return {"ARI": sd.metrics.adjusted_rand_index(obs["cell_type"], obs["leiden"])}
