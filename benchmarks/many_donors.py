"""Time `tl.differential_expression` on a large file whose cells are dealt to many donors and clusters.

Donors are runs of cells, and clusters and conditions are drawn at random, so no gene should be found.
"""

import argparse
import resource
import time

import numpy as np

import scdimred as sd


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--donors", type=int, default=1000)
    parser.add_argument("--clusters", type=int, default=100)
    parser.add_argument("--paired", action="store_true", help="give every donor both conditions")
    parser.add_argument("--memory", default="2GB")
    options = parser.parse_args()

    sd.settings.memory = options.memory
    adata, rng = sd.read(options.data), np.random.default_rng(0)
    adata.obs["donor"] = donors = np.arange(adata.n_obs) * options.donors // adata.n_obs
    adata.obs["treated"] = rng.integers(2, size=adata.n_obs)[slice(None) if options.paired else donors]
    adata.obs["cluster"] = rng.integers(options.clusters, size=adata.n_obs)
    start, cpu_start = time.perf_counter(), time.process_time()
    table = sd.tl.differential_expression(adata, "treated", donor="donor", groupby="cluster")
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{len(table):,} tests in {seconds:.0f} s ({cpu_seconds:.0f} CPU s), with a peak of {peak:.2f} GB.")
    print(
        f"{table['group'][table['padj'] <= 0.05].nunique()} of {options.clusters} clusters have a gene at an FDR of 5%."
    )


if __name__ == "__main__":
    main()
