"""The speed table: each step on each input, beside its fastest peer.

    python benchmarks/table.py [INPUT...] [--cases CASE...] [--real pbmc3k.h5ad] [--atlas FILE] [--seed N]

All peers first run a heat on 10,000 cells. For each step, those within `MARGIN` of the heat's best then run on
the input: the first to the end, and each other until it has taken as long as the fastest so far. Heats count CPU
seconds, so a busy machine can run them, and are kept in `heats/` under the work folder.
"""

import argparse
import json
import sys
from pathlib import Path

from harness import CONTENDERS, load_case
from run import SHAPES, WARM_UP_CELLS, WORK, inputs_for, markdown, race, simulated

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
MARGIN = 3  # in CPU seconds: a peer that fills two cores would still take 1.5 times as long as one that fills one
UNEVEN, MANY_CELLS = {"neighbours"}, 100_000  # searches scale so differently that no heat rules one out at this size
STREAMING = ("scanpy-dask",)
LIGHTER_JOBS = ("brisc-detection-rates",)  # these have a row of their own


def stages_of(result):
    return [stage for stage in result if stage not in ("peak GB", "notes", "whole process")]


def finished(results, stage):
    """Each peer's seconds, of those that got to the end of the stage."""
    return {name: result[stage] for name, result in results.items() if result.get(stage, 0) > 0}


def heats(case, names, work):
    """Each peer's CPU seconds by stage."""
    file = work / "heats" / f"{case}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    found = json.loads(file.read_text()) if file.exists() else {}
    for name in [name for name in names if name not in found]:
        inputs = inputs_for(load_case(case), simulated(work, "atlas", WARM_UP_CELLS, 0, "h5ad"), work)
        if not (stages := stages_of(result := race(case, name, inputs, work, cpu=True))):
            sys.exit(f"{name} {result['notes']} in the heat of {case}")
        found[name] = {stage: result[stage] for stage in stages}
        file.write_text(json.dumps(found, indent=1))
    return {name: found[name] for name in names}


def finals(case, heat, inputs, work, open_stages, cpu):
    """The results of the peers that may be the fastest at some stage. One that fails gives its place to the next."""
    results = {}
    while True:
        chances = {name: {} for name in heat if name not in results}  # seconds over the best, in each stage's heat
        for name, behind in chances.items():
            for stage, seconds in heat[name].items():
                ratio = seconds / min(finished(heat, stage).values())
                behind |= {stage: ratio} if ratio <= MARGIN or stage in open_stages else {}
        if not (name := min(filter(chances.get, chances), key=lambda each: min(chances[each].values()), default="")):
            return results
        last = list(chances[name])[-1]
        limits = {last: min(finished(results, last).values(), default=0)}
        results[name] = race(case, name, inputs, work, limits=limits, last=last, cpu=cpu)
        print(case, name, results[name], file=sys.stderr)
        if not stages_of(results[name]):
            del heat[name]


def seconds(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:#.2g}"


def figures(result, stage):
    return [seconds(result[stage]), f"{result['peak GB']:.1f}"]


def rows_of(case, data, many_cells, options):
    work, cpu = options.work, options.cpu
    inputs = inputs_for(load_case(case), data, work)
    names = [name for name in CONTENDERS if not name.startswith(OURS) and name in (options.peers or CONTENDERS)]
    names = [name for name in names if name in STREAMING or not inputs[0].is_dir()]
    lighter = [name for name in names if name in LIGHTER_JOBS]
    names = [name for name in names if name not in lighter]
    heat = heats(case, names, work) if len(names) > 1 else {}
    if options.prepare:
        return
    if heat:
        peers = finals(case, heat, inputs, work, UNEVEN if many_cells else (), cpu)
    else:
        peers = {name: race(case, name, inputs, work, cpu=cpu) for name in names}
    groups = [peers, *({name: race(case, name, inputs, work, cpu=cpu)} for name in lighter)]
    ours = race(case, OURS, inputs, work, cpu=cpu)
    print(case, OURS, ours, file=sys.stderr)
    if not stages_of(ours):
        yield [case, ours["notes"], *[""] * 5]
    for stage in stages_of(ours):
        for results in groups:
            row = [stage, *figures(ours, stage)]
            if ran := finished(results, stage):
                name = min(ran, key=ran.get)
                yield [*row, name, *figures(results[name], stage), f"{ran[name] / ours[stage]:.1f}"]
            else:
                yield [*row, *[""] * 4]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--real", type=Path, help="an h5ad file or a store, with cell_type and batch in obs")
    parser.add_argument("--atlas", type=Path, help="a file like --real, in place of the simulated atlas")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--peers", nargs="+", help="default: all")
    parser.add_argument("--cpu", action="store_true", help="give CPU seconds, for a busy machine")
    parser.add_argument("--prepare", action="store_true", help="only make the inputs and run the heats")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()

    header = ["Input", "Step", "Seconds", "Peak GB", "Fastest peer", "Its seconds", "Its peak GB", "Ratio"]
    print(markdown(header, []), flush=True)
    for name in options.inputs or [name for name in CASES if options.real or name != "real"]:
        suffix = "zarr" if name == "large" else "h5ad"
        data = vars(options).get(name) or simulated(options.work, name, None, options.seed, suffix)
        many_cells = name in SHAPES and SHAPES[name]["cells"] >= MANY_CELLS
        for case in options.cases or CASES[name]:
            for row in rows_of(case, data, many_cells, options):
                print("|", " | ".join([name, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
