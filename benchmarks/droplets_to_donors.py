"""Check the one command that goes from raw 10x folders to the genes that differ between conditions.

The input is the interferon study of Kang et al. 2018: an h5ad of counts with `donor`, `condition` and `cell_type`.
Its cells are real. The empty droplets around them are simulated, from each sample's mean profile.
"""

import argparse
import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import read_h5ad
from run import WORK
from scipy.io import mmwrite

EMPTY_DROPLETS = {(1, 10): 20_000, (60, 300): 2_000}  # in each sample, by their range of counts
INTERFERON_GENES = ["ISG15", "ISG20", "IFIT1", "IFIT2", "IFIT3", "MX1", "OAS1", "IFI6", "RSAD2", "CXCL10"]
MONOCYTES, FDR, LEAST_LOG2FC = "CD14 Mono", 0.05, 2
BARCODE = r"([ACGT]{16}-1)"


def empty_droplets(cells, rng):
    depths = np.concatenate([rng.integers(*limits, count, endpoint=True) for limits, count in EMPTY_DROPLETS.items()])
    profile = np.asarray(cells.sum(axis=0, dtype=float)).ravel()
    entries = np.arange(len(depths)).repeat(depths), rng.choice(len(profile), depths.sum(), p=profile / profile.sum())
    return sp.csr_matrix((np.ones(depths.sum(), np.int32), entries), (len(depths), len(profile)))


def write_folder(folder, counts, barcodes, genes):
    folder.mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / "matrix.mtx.gz", "wb", compresslevel=1) as file:
        mmwrite(file, counts.T, field="integer")
    features = pd.DataFrame({"id": [f"G{at:06}" for at in range(len(genes))], "name": genes, "type": "Gene Expression"})
    features.to_csv(folder / "features.tsv.gz", sep="\t", header=False, index=False)
    pd.Series(barcodes).to_csv(folder / "barcodes.tsv.gz", header=False, index=False)


def build(data, home):
    """Write a raw folder for each donor and condition, `samples.csv`, and the real cells' types as `truth.csv`."""
    adata, rng, sheet, truth = read_h5ad(data), np.random.default_rng(0), [], []
    for (donor, disease), rows in adata.obs.groupby(["donor", "condition"], observed=True).indices.items():
        counts = sp.vstack([adata.X[rows].astype(np.int32), empty_droplets(adata.X[rows], rng)], format="csr")
        barcodes = np.array(["".join(each) + "-1" for each in rng.choice(list("ACGT"), (counts.shape[0], 14))])
        barcodes = np.char.add("ACGT"[len(sheet) // 4 % 4] + "ACGT"[len(sheet) % 4], barcodes)
        order = np.unique(barcodes, return_index=True)[1]  # sorted, as Cell Ranger has them, and without repeats
        path = Path(f"{donor}_{disease}", "outs", "raw_feature_bc_matrix")
        write_folder(home / path, counts[order], barcodes[order], adata.var_names)
        sheet.append({"sample": path.parts[0], "path": path, "donor": donor, "disease": disease})
        truth.append(pd.Series(adata.obs["cell_type"].to_numpy()[rows], barcodes[: len(rows)], name="cell_type"))
    pd.concat(truth).to_csv(home / "truth.csv")
    pd.DataFrame(sheet).to_csv(home / "samples.csv", index=False)


def check(home):
    """Print what the run found, and return whether each large cluster of monocytes has all the interferon genes."""
    truth = pd.read_csv(home / "truth.csv", index_col=0)["cell_type"]
    cells = pd.read_csv(home / "results/clusters.csv", dtype=str)
    types = cells["cell"].str.extract(BARCODE, expand=False).map(truth).fillna("empty")
    print(f"Kept {(types != 'empty').sum()} of {len(truth)} cells, and {(types == 'empty').sum()} empty droplets.")
    print(pd.read_csv(home / "results/differential_abundance.csv").to_string(index=False))

    genes = pd.read_csv(home / "results/differential_expression.csv", dtype={"group": str})
    shares = cells["leiden"][types == MONOCYTES].value_counts(normalize=True)
    passed = []
    for cluster in shares.index[shares >= 0.2]:
        tests = genes[genes["group"] == cluster].set_index("gene").reindex(INTERFERON_GENES)
        print(f"\nCluster {cluster} holds {shares[cluster]:.0%} of the monocytes.\n{tests.to_string()}")
        passed.append(((tests["padj"] <= FDR) & (tests["log2fc"] >= LEAST_LOG2FC)).all())
    return bool(passed) and all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--no-doublets", action="store_true", help="leave --doublets out of the command")
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()
    home = options.work / f"{options.data.stem}-droplets"
    if not (home / "samples.csv").exists():
        build(options.data, home)
    words = ["run", "samples.csv", "--batch", "sample", *([] if options.no_doublets else ["--doublets"])]
    words += ["--donor", "donor", "--condition", "disease", "--out", "results", "--overwrite"]
    subprocess.run([sys.executable, "-m", "scdimred", *words], cwd=home, check=True)
    if not check(home):
        sys.exit("The interferon genes were not found in the monocytes.")
    print("\nThe interferon genes were found in the monocytes.")


if __name__ == "__main__":
    main()
