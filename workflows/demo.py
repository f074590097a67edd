"""The main job on 700 labelled blood cells that ship with scanpy: from a store on disk to clusters and their scores.

The cells are from Zheng et al. 2017 (10x Genomics), as reduced and labelled in scanpy's pbmc68k_reduced.
"""

import logging
import sys
from pathlib import Path

import scanpy as sc
from anndata import AnnData

import scdimred as sd
from scdimred.cli import main
from scdimred.engine.progress import progress_log

progress_log.setLevel(logging.WARNING)  # or a first run would print the time that each step takes to compile
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "results/demo")
folder.mkdir(parents=True, exist_ok=True)
if not (store := folder / "pbmc.zarr").exists():
    shipped = sc.datasets.pbmc68k_reduced()
    cells = AnnData(shipped.raw.X, obs=shipped.obs[["bulk_labels"]], var=shipped.raw.var[[]])
    sd.write(sd.read(cells, values="log"), store)  # its raw is already log-normalised
sys.exit(main(["run", str(store), "--labels", "bulk_labels", "--out", str(folder / "run")]))
