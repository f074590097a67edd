"""The speed table: each step on each input, beside its fastest peer.

    python benchmarks/table.py [INPUT...] [--cases CASE...] [--real pbmc3k.h5ad] [--seed N]

A peer is stopped when a stage has taken `PATIENCE` times ours; its row then says "over".
"""

import argparse
from pathlib import Path

from harness import CONTENDERS, load_case
from run import SHAPES, WORK, inputs_for, markdown, race, show, simulated

OURS = "scdimred"
TO_CLUSTERS = ["pca", "graph"]
EVERY_CASE = [*TO_CLUSTERS, "command", "steps", "on_pcs", "markers", "aggregate", "f_test", "harmony", "scrublet"]
EVERY_CASE += ["ingest", "convert", "regress_out"]
CASES = dict.fromkeys(SHAPES, TO_CLUSTERS) | {
    "real": [*EVERY_CASE, "logreg"],
    "atlas": EVERY_CASE,
    "large": [*TO_CLUSTERS, "on_pcs", "harmony"],  # a store of 38 GB once loaded: other peers cannot hold it
    "500-labels": ["steps", "on_pcs", "markers", "f_test"],
    "2000-batches": ["steps", "harmony", "scrublet"],
}
PATIENCE, LEAST_LIMIT = 3, 2.0
EARLY_PATIENCE = {"graph": 15, "steps": 40}  # a peer that is stopped misses its later stages
STREAMING = ("scanpy-dask",)


def rows_of(case, data, work, peers):
    inputs = inputs_for(load_case(case), data, work)
    ours = race(case, OURS, inputs, work, {}, repeats=1)
    stages = [stage for stage in ours if stage not in ("peak GB", "notes", "whole process")]
    early = {"graph": stages[:2], "steps": stages[:-1]}.get(case, ())
    limits = {s: max((EARLY_PATIENCE[case] if s in early else PATIENCE) * ours[s], LEAST_LIMIT) for s in stages}
    names = [name for name in CONTENDERS if not name.startswith(OURS) and (peers is None or name in peers)]
    names = [name for name in names if name in STREAMING or not inputs[0].is_dir()]
    others = {name: race(case, name, inputs, work, limits, repeats=1) for name in names}
    for stage in stages:
        row = [stage, show(ours[stage]), show(ours["peak GB"])]
        if ran := {name: each for name, each in others.items() if stage in each}:
            name = min(ran, key=lambda name: abs(ran[name][stage]))
            theirs = ran[name][stage]
            peer = (
                [", ".join(ran), show(theirs), ""] if theirs < 0 else [name, show(theirs), show(ran[name]["peak GB"])]
            )
            row += [*peer, show(round(theirs / ours[stage], 1))]
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--real", type=Path, help="an h5ad file or a store, with cell_type and batch in obs")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--peers", nargs="*", help="default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()

    print(markdown(["Input", "Step", "Seconds", "Peak GB", "Fastest peer", "Seconds", "Peak GB", "Ratio"], []))
    for name in options.inputs or [name for name in CASES if options.real or name != "real"]:
        suffix = "zarr" if name == "large" else "h5ad"
        data = options.real if name == "real" else simulated(options.work, name, None, options.seed, suffix)
        for case in options.cases or CASES[name]:
            for row in rows_of(case, data, options.work, options.peers):
                print("|", " | ".join([name, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
