"""Time neighbours, Leiden and UMAP on the PCs in a .npy file, and measure memory and scratch from outside.

It prints a digest of each result, to compare budgets and workers. If `NAME.clouds.npy` lies beside the file, cells
marked −1 there are a planted type, and it reports whether they get their own cluster and island.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from contextlib import nullcontext, suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
import psutil


def names_store(n_cells: int, path: Path) -> None:
    """Write a store of cell names alone, which `sd.read` leaves on disk where they are many."""
    import anndata as ad
    import pandas as pd
    import scipy.sparse as sp

    import scdimred as sd

    obs = pd.DataFrame(index=pd.RangeIndex(n_cells).astype(str))
    sd.write(ad.AnnData(sp.csr_matrix((n_cells, 1), dtype="f4"), obs), path)


def planted_type(planted: np.ndarray, clusters: np.ndarray, layout: np.ndarray) -> str:
    own = clusters == np.bincount(clusters[planted]).argmax()
    center = np.median(layout[planted], axis=0)
    radius = np.quantile(np.linalg.norm(layout[planted] - center, axis=1), 0.95)
    blocks = (np.linalg.norm(block - center, axis=1) for block in np.array_split(layout, 64))
    within = np.concatenate([apart <= 2 * radius for apart in blocks])
    return (
        f"Of {len(planted)} planted cells, {own[planted].sum()} share a cluster of {own.sum()}. Within twice the "
        f"radius that holds 95% of them in the layout lie {within.sum() - within[planted].sum()} other cells."
    )


def run(options: argparse.Namespace, names: Path, scratch: Path) -> None:
    import scdimred as sd
    from scdimred.pipeline.config.compute import Compute

    sd.settings.memory, sd.settings.workers, sd.settings.scratch = options.memory, options.workers, scratch
    cluster = Compute(cluster="local", workers=options.processes, memory=options.memory, scratch=scratch)
    with cluster.apply(scratch) if options.processes else nullcontext():
        for n_cells in (70_000, None):  # the first round compiles
            adata = sd.read(names)[:n_cells].copy() if n_cells else sd.read(names)
            adata.obsm["X_pca"] = np.load(options.pcs, mmap_mode=None if options.load else "r")[:n_cells]
            seconds, on_driver = {}, time.process_time()
            steps = {"neighbors": sd.pp.neighbors, "leiden": sd.tl.leiden, "umap": sd.tl.umap}
            for name, step in steps.items():
                start = time.perf_counter()
                step(adata)
                seconds[name] = time.perf_counter() - start
        on_driver = time.process_time() - on_driver
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(*(f"{name} {each:.1f} s," for name, each in seconds.items()), f"in all {sum(seconds.values()):.1f} s")
    print(f"Driver: {on_driver:.0f} CPU seconds, and a peak of {peak / 1e9:.2f} GB.")
    clusters, layout = adata.obs["leiden"].array.codes, np.asarray(adata.obsm["X_umap"])
    record = {key: each for key, each in adata.uns["neighbors"].items() if key in ("recall", "distance_ratio", "route")}
    print(f"{clusters.max() + 1} clusters.", record)
    if (clouds := options.pcs.with_suffix(".clouds.npy")).exists() and len(
        planted := np.flatnonzero(np.load(clouds) < 0)
    ):
        print(planted_type(planted, clusters, layout))
    if options.digests:
        graphs = [each.compute() if hasattr(each, "compute") else each for each in adata.obsp.values()]
        graphs = [each.sorted_indices() for each in graphs]
        arrays = [*(array for each in graphs for array in (each.indices, each.data)), clusters, layout]
        print("Digests:", *(sha256(each.tobytes()).hexdigest()[:8] for each in arrays))


def scratch_bytes(folder: Path) -> int:
    with suppress(OSError):  # files come and go
        return sum(file.stat().st_blocks * 512 for file in folder.rglob("*"))
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pcs", type=Path)
    parser.add_argument("--memory", default="4GB")
    parser.add_argument("--workers", type=int, help="threads")
    parser.add_argument("--processes", type=int, help="use this many worker processes")
    parser.add_argument("--load", action="store_true", help="load the PCs, and do not map them")
    parser.add_argument("--digests", action="store_true", help="this loads the graph, after the peak was measured")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    n_cells, names = len(np.load(options.pcs, mmap_mode="r")), options.pcs.with_suffix(".names.zarr")
    if not names.exists():
        (writer := context.Process(target=names_store, args=(n_cells, names))).start()
        writer.join()
    with tempfile.TemporaryDirectory(dir=options.pcs.parent) as scratch:
        (child := context.Process(target=run, args=(options, names, Path(scratch)))).start()
        most = resident = 0
        while child.is_alive():
            with suppress(psutil.Error):
                resident = max(resident, psutil.Process(child.pid).memory_info().rss)
            most = max(most, scratch_bytes(Path(scratch)))
            child.join(0.5)
    print(f"From outside: at most {resident / 1e9:.2f} GB resident, and {most / n_cells:.0f} bytes of scratch a cell.")


if __name__ == "__main__":
    main()
