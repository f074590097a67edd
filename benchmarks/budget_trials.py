"""Try every public step on data of random shapes under random budgets, and measure its peak memory from outside.

    python benchmarks/budget_trials.py [--trials 0:200] [--steps NAME...] [--set cells=1000000 memory=1e9]

A trial is decided by its number, so `--trials 17` repeats one. It fails if its peak is over the budget, if it crashes,
or if it is refused again at the amount that its refusal named. Each runs in a fork of this process, which spares it the
imports. Compiling takes memory too, so a trial that compiled a kernel is repeated. Linux only.
"""

import argparse
import json
import logging
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import psutil
import scipy.sparse as sp
from numba.core.event import install_recorder

import scdimred as sd
from scdimred.adapter.steps.declaration import public_steps
from scdimred.engine.settings import parse_memory
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.plan import plan, plan_summary

STEPS = {name.partition(".")[2]: function for name, function in public_steps().items()}
GENES = [f"G{number}" for number in range(20, 40)]
LOGGED = ["normalize_total", "log1p"]
LABELS, BATCH = {"labels": "label"}, {"batch_key": "batch"}
CONDITION = {"condition": "condition", "donor": "donor", "groupby": "label"}
RANKINGS = ("correlation", "mutual_info", "fisher", "f_test")
MOST_RETRIES = 4
MOST_MEMORY = 3 * 10**9  # past which a trial is ended, or not retried


def each(name, values, **others):
    return [{name: value, **others} for value in values]


# For each job: the steps before it, the most cells that keep it quick, and the sets of arguments to draw from.
JOBS = {
    "calculate_qc_metrics": ([], 300_000, [{"inplace": True}]),
    "call_cells": ([], 100_000, [{"lower": 30}, {"lower": 30} | BATCH]),
    "clr": ([], 300_000, each("by", ["cell", "feature"])),
    "doublets": ([], 10_000, [{}, BATCH]),
    "drop_correlated": (LOGGED, 50_000, [{}]),
    "filter_cells": ([], 300_000, [{"min_genes": 30}]),
    "filter_damaged": ([], 300_000, [{}, BATCH]),
    "filter_genes": ([], 300_000, [{"min_cells": 3}]),
    "harmony_integrate": ([], 50_000, [{"key": "batch"}]),
    "highly_variable_genes": (LOGGED, 300_000, [{"n_top_genes": 200}, {"n_top_genes": 200} | BATCH]),
    "log1p": ([], 300_000, [{}]),
    "neighbors": ([], 100_000, [{}]),
    "normalize_pearson_residuals": ([], 100_000, [{}]),
    "normalize_total": ([], 300_000, [{}, {"exclude_highly_expressed": True, "max_fraction": 0.3}]),
    "pca": (LOGGED, 30_000, [{"n_comps": 20}, {"n_comps": 20, "scale": True, "max_value": 10}]),
    "regress_out": (LOGGED, 300_000, each("keys", [["depth"], ["batch"]])),
    "restore_counts": (LOGGED, 300_000, [{}]),
    "scale": (LOGGED, 300_000, [{"max_value": 10}]),
    "scrublet": ([], 10_000, [{"n_prin_comps": 10}, {"n_prin_comps": 10} | BATCH]),
    "subset": ([], 300_000, [{"obs": {"depth": {"mads": 2}}, "by": "batch"}]),
    "tfidf": ([], 300_000, [{}]),
    "variance_threshold": (LOGGED, 300_000, [{"threshold": 0.001}]),
    "compare": (LOGGED, 20_000, [LABELS | {"methods": ["fisher", "pca"], "n_features": 10}]),
    "cross_validate": (LOGGED, 100_000, [LABELS | {"genes": GENES}, LABELS | {"use_rep": "X_pca"}]),
    "cut_clusters": (["neighbors", "leiden"], 20_000, [{"n_clusters": 2}]),
    "differential_abundance": ([], 300_000, [CONDITION]),
    "differential_expression": ([], 20_000, [CONDITION]),
    "ingest": ([], 50_000, [{"obs": "label", "min_shared": 0.01}]),
    "kmeans": ([], 100_000, [{"n_clusters": 30, "n_init": 2}]),
    "leiden": (["neighbors"], 50_000, each("resolution", [1.0, "auto"])),
    "name_clusters": (LOGGED, 300_000, [{"groupby": "label", "markers": {"one": GENES}}]),
    "rank_features": (LOGGED, 100_000, each("method", RANKINGS, **LABELS)),
    "rank_genes_groups": (LOGGED, 100_000, each("method", ["t-test", "wilcoxon"], groupby="label")),
    "score_genes": (LOGGED, 300_000, [{"gene_list": GENES}]),
    "score_genes_cell_cycle": (LOGGED, 300_000, [{"s_genes": GENES[:10], "g2m_genes": GENES[10:]}]),
    "select_features": (LOGGED, 30_000, each("method", ["panel", "fisher", "mrmr", "forward"], n_features=5, **LABELS)),
    "umap": (["neighbors"], 50_000, [{"maxiter": 10}]),
    "aggregate": ([], 300_000, [{"by": "label", "func": ["mean", "var"]}, {"by": ["label", "batch"], "func": "sum"}]),
    "reference": ([*LOGGED, "highly_variable_genes", "pca"], 30_000, [{"obs": "label"}]),
    "convert": ([], 300_000, each("suffix", [".zarr", ".h5ad"])),
    "run": ([], 20_000, [{}, {"batch": "batch"}]),
}
AS_A_PRELUDE = {"leiden": {"resolution": "auto"}, "highly_variable_genes": {"n_top_genes": 200}, "pca": {"n_comps": 10}}


@dataclass(frozen=True)
class Trial:
    job: str
    arguments: dict
    cells: int
    genes: int
    labels: int
    batches: int
    columns: int
    image: int  # megabytes in uns
    memory: int
    depth: int = 60  # UMIs a cell
    workers: int = 2


def draw(number, jobs):
    """The jobs take turns. Sizes are uniform in their logarithms, and the larger of two draws."""
    rng, job = np.random.default_rng(number), jobs[number % len(jobs)]
    _, most_cells, choices = JOBS[job]

    def size(low, high):
        return round(low * (max(high, low) / low) ** rng.random(2).max())

    cells, genes = size(600, most_cells), size(300, 250_000)
    labels = size(2, min(cells // 30, 2000, 3e7 // genes))  # the work grows with labels × genes
    batches, columns, memory = size(2, min(cells // 200, 200)), size(1, 256), rng.integers(45, 80) * 10**7
    arguments, image = choices[rng.integers(len(choices))], size(1, 300) * (rng.random() < 0.2)
    return Trial(job, arguments, cells, genes, labels, batches, columns, image, int(memory))


def simulated(trial, seed=0):
    """Shallow cells. Two thirds of their counts fall on genes of uneven popularity, and the rest on their label's."""
    rng, n = np.random.default_rng(seed), trial.cells
    label, batch = rng.permutation(n) % trial.labels, np.arange(n) * trial.batches // n
    depth = rng.integers(trial.depth // 3, 5 * trial.depth // 3, n)
    genes = (trial.genes * rng.random(depth.sum(), np.float32) ** 4).astype(np.int32)
    genes[::3] = (np.repeat(label, depth)[::3] * 7 + rng.integers(12, size=len(genes[::3]))) * 13
    indptr = np.append(0, np.cumsum(depth))
    counts = sp.csr_matrix((np.ones(len(genes), np.float32), genes % trial.genes, indptr), (n, trial.genes))
    counts.sum_duplicates()
    donor = rng.integers(6, size=n)
    codes = {"label": label, "batch": batch, "donor": donor, "condition": donor % 2}
    obs = {
        key: pd.Categorical.from_codes(each, [f"{key}{code}" for code in range(each.max() + 1)])
        for key, each in codes.items()
    }
    obs |= {"depth": depth} | {f"column{number}": rng.random(n) for number in range(trial.columns)}
    obs |= {f"column{number}": obs["batch"] for number in range(7, trial.columns, 8)}
    barcodes = [f"ACGTACGT{cell}" for cell in range(n)]
    obs |= {f"column{number}": barcodes for number in range(30, trial.columns, 64)}
    var = pd.DataFrame(index=[f"MT-{gene}" if gene < 3 else f"G{gene}" for gene in range(trial.genes)])
    adata = ad.AnnData(counts, pd.DataFrame(obs, index=[f"cell{cell}" for cell in range(n)]), var)
    adata.obsm["X_pca"] = (3 * rng.normal(size=(trial.labels, 20))[label] + rng.normal(size=(n, 20))).astype(np.float32)
    adata.uns["image"] = np.zeros((trial.image, 1000, 1000), np.uint8)
    return adata


def write_input(trial, folder):
    simulated(trial).write_h5ad(folder / "input.h5ad")
    if trial.job == "ingest":
        reference = simulated(replace(trial, cells=min(trial.cells, 5000), columns=0, image=0), seed=1)
        for name in JOBS["reference"][0]:
            STEPS[name](reference, **AS_A_PRELUDE.get(name, {}))
        sd.write(reference, folder / "reference.zarr")


def print_plan(config):
    print(plan_summary(plan(load_config(config))), flush=True)


def calls(trial, folder):
    """Yield the name of each call that the trial makes, and the call."""
    source, arguments = folder / "input.h5ad", trial.arguments
    if trial.job == "convert":
        yield "convert", partial(sd.convert, source, folder / f"copy{arguments['suffix']}", overwrite=True)
    elif trial.job in ("run", "plan"):
        config = {"input": str(source), "output": tempfile.mkdtemp(dir=folder), "labels": "label", **arguments}
        config["compute"] = {"memory": trial.memory, "workers": trial.workers}
        yield trial.job, partial(sd.run, config) if trial.job == "run" else partial(print_plan, config)
    else:
        opened = []
        yield "read", lambda: opened.append(sd.read(source))
        for name in JOBS[trial.job][0]:
            yield name, partial(STEPS[name], opened[0], **AS_A_PRELUDE.get(name, {}))
        more = {"reference": folder / "reference.zarr"} if trial.job == "ingest" else {}
        yield trial.job, partial(STEPS[trial.job], opened[0], **arguments, **more)


def attempt(trial, folder):
    sd.settings.memory, sd.settings.workers, sd.settings.scratch = trial.memory, trial.workers, folder
    with install_recorder("numba:compile") as compiled:
        for name, call in calls(trial, folder):
            try:
                call()
            except sd.InputError as error:
                return {"refused": name, "message": str(error), "compiled": bool(compiled.buffer)}
    return {"compiled": bool(compiled.buffer)}


def in_a_fork(function, folder, seconds):
    """Return what the function returns, with the `peak` bytes and CPU `seconds` that the kernel saw."""
    (answer := folder / "answer.json").write_text("{}")
    if not (child := os.fork()):
        if seconds:  # of CPU time, so that a busy machine changes no verdict
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 10))
        try:
            found = function() or {}
        except BaseException:
            found = {"crashed": traceback.format_exc()}
        answer.write_text(json.dumps(found | {"shared": psutil.Process().memory_info().shared}))
        os._exit(0)
    while not (ended := os.wait4(child, os.WNOHANG))[0]:
        if seconds and psutil.Process(child).memory_info().rss > MOST_MEMORY:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.02)
    _, status, usage = ended
    found = json.loads(answer.read_text())
    if status:
        found["timed out" if os.WTERMSIG(status) == signal.SIGXCPU else "crashed"] = f"status {status}"
    # A fork maps the libraries' pages only as it touches them, where a fresh process has all that importing touched.
    unmapped = max(psutil.Process().memory_info().shared - found.pop("shared", np.inf), 0)
    return found | {"peak": 1024 * usage.ru_maxrss + unmapped, "seconds": usage.ru_utime + usage.ru_stime}


def run_trial(trial, seconds):
    """Return the verdict, and each attempt with its budget."""
    attempts, faults = [], []
    with tempfile.TemporaryDirectory() as name:
        written = in_a_fork(partial(write_input, trial, folder := Path(name)), folder, 0)
        assert "crashed" not in written, written["crashed"]
        while len(attempts) < MOST_RETRIES:
            if (found := in_a_fork(partial(attempt, trial, folder), folder, seconds)).get("compiled"):
                found = in_a_fork(partial(attempt, trial, folder), folder, seconds)
            faults += ["OVER"] * (found["peak"] > trial.memory) + ["CRASHED"] * ("crashed" in found)
            named = re.search(r"budget of at least ([\d.]+ .B)", found.get("message", ""))
            if named and found["refused"] in [each["refused"] for each in attempts]:
                faults.append("REFUSED AGAIN")
            attempts.append(found | {"memory": trial.memory})
            if not named or parse_memory(named[1]) > MOST_MEMORY:
                break
            trial = replace(trial, memory=parse_memory(named[1]))
    unfinished = "timed out" if "timed out" in found else "too large to retry" if named else "not applicable"
    finished = "held" if len(attempts) == 1 else "held at the named amount"
    return faults[0] if faults else unfinished if found.keys() & {"timed out", "refused"} else finished, attempts


def run_all(trials, seconds):
    """Print the verdict on each of the trials, which come with their names. Return the count of each verdict."""
    logging.getLogger("scdimred").setLevel(logging.ERROR)
    sd.pp.normalize_total(ad.AnnData(sp.eye(3, format="csr", dtype=np.float32)))  # starts numba, as any step does
    verdicts = Counter()
    for name, trial in trials:
        verdict, attempts = run_trial(trial, seconds)
        verdicts[verdict] += 1
        peaks = ", ".join(f"{each['peak'] / 1e6:.0f} of {each['memory'] / 1e6:.0f} MB" for each in attempts)
        shape = " ".join(f"{key}={value}" for key, value in list(asdict(trial).items())[2:8])
        spent = sum(each["seconds"] for each in attempts)
        print(f"{name} {verdict}: {trial.job} {str(trial.arguments)[:70]} {shape}: {peaks}, {spent:.1f} CPU s")
        for each in attempts:
            if note := each.get("message") or each.get("crashed"):
                print(f"    {note}")
        sys.stdout.flush()
    print(dict(verdicts))
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", nargs="+", default=["0:200"], help="numbers, or ranges such as 0:200")
    parser.add_argument("--steps", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME")
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=JSON", help="fix these in place of drawing them")
    parser.add_argument("--seconds", type=int, default=120, help="of CPU time, after which an attempt is ended")
    options = parser.parse_args()
    assert JOBS.keys() >= STEPS.keys(), f"No trial for {STEPS.keys() - JOBS.keys()}"
    fixed = {key: json.loads(value) for key, value in (each.split("=", 1) for each in options.set)}
    fixed = {key: int(value) if isinstance(value, float) else value for key, value in fixed.items()}
    ranges = [list(map(int, each.split(":"))) for each in options.trials]
    numbers = [number for each in ranges for number in (range(*each) if len(each) > 1 else each)]
    verdicts = run_all([(number, replace(draw(number, options.steps), **fixed)) for number in numbers], options.seconds)
    sys.exit(any(verdict.isupper() for verdict in verdicts))


if __name__ == "__main__":
    main()
