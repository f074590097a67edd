"""Score the default run against the labels of every h5ad file in a folder.

python benchmarks/quality.py FOLDER [--labels cell_type]
"""

import argparse
import logging
import tempfile
from pathlib import Path

import pandas as pd

import scdimred as sd


def score(path: Path, labels: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        obs = sd.run({"input": str(path), "output": str(Path(folder) / "run"), "labels": labels}).obs
    n_cells = sd.read(path).n_obs
    return {
        "cells": n_cells,
        "kept": len(obs) / n_cells,
        "types": obs[labels].nunique(),
        "clusters": obs["leiden"].nunique(),
        "ARI": sd.metrics.adjusted_rand_index(obs[labels], obs["leiden"]),
        "NMI": sd.metrics.normalized_mutual_info(obs[labels], obs["leiden"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--labels", default="cell_type", help="the column of obs that holds the true types")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.folder.glob("*.h5ad"))):
        parser.error(f"there is no h5ad file in {arguments.folder}")
    logging.disable(logging.INFO)
    table = pd.DataFrame.from_dict({path.stem: score(path, arguments.labels) for path in paths}, orient="index")
    print(table.round(3).to_string())
    print(f"mean ARI {table['ARI'].mean():.3f}")


if __name__ == "__main__":
    main()
