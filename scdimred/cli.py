"""The `scdimred` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import __version__
from .engine.settings import settings
from .errors import InputError, called_with, flag
from .pipeline.runs.signals import Stopped, stoppable
from .pipeline.stack import with_stack_room

if TYPE_CHECKING:
    from .pipeline.config.model import Config

FAILED, BAD_INPUT, SOME_FAILED = 1, 2, 3
EXIT_CODES = "Exit codes: 0 done; 1 failed; 2 bad input; 3 some runs of a sweep failed; 128 + N stopped by signal N."
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")

_Options = dict[str, tuple[str, str]]  # by name: the placeholder for its value, and its help

_DATA = "files, folders, globs or a sample sheet"
_READING = {
    "layer": ("NAME", "read this layer in place of X; raw reads raw.X"),
    "obs": ("TABLE", "a CSV or TSV table of cell annotations, matched by cell name"),
    "values": ("KIND", "what X holds: counts, normalized, log or continuous"),
    "orientation": ("WAY", "for a table: cells_by_genes if its rows are cells, or genes_by_cells"),
    "join": ("HOW", "for many files: keep the genes that all have (inner, the default) or that any has (outer)"),
    "feature_types": ("TYPE", "the features to keep, such as Peaks or 'Antibody Capture', or all"),
    "genome": ("NAME", "for a 10x HDF5 file with several genomes: the one to keep"),
}
_COLUMNS = {
    "labels": ("COLUMN", "the column of known cell types, to score the clusters against"),
    "batch": ("COLUMN", "the column of batches: variable genes are chosen within each, and Harmony corrects for them"),
    "donor": ("COLUMN", "the column of donors: the replicates of --condition, held out whole in cross-validation"),
    "condition": ("COLUMN", "the column of conditions, to test for differential expression and abundance by cluster"),
    "reference": ("NAME", "the condition that the others are compared with (default: the first)"),
}
_RESOURCES = {
    "workers": ("N", "the number of threads (default: all available cores)"),
    "memory": ("SIZE", "the most memory to use, such as 4GB (default: 80%% of what is allowed)"),
    "scratch": ("DIR", "a folder for temporary files that do not fit in memory (default: the system's)"),
}


def _parser() -> argparse.ArgumentParser:
    description = "Gene selection, dimensionality reduction and clustering of single-cell atlases, from disk."
    parser = argparse.ArgumentParser(prog="scdimred", description=description, epilog=EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"scdimred {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(function: Callable[[argparse.Namespace], int], *groups: _Options) -> argparse.ArgumentParser:
        name, words = function.__name__.lstrip("_"), function.__doc__
        added = commands.add_parser(name, help=words, description=words, epilog=EXIT_CODES)
        added.set_defaults(command=function)
        for option, (metavar, meaning) in (item for group in groups for item in group.items()):
            added.add_argument(flag(option), metavar=metavar, help=meaning, type=int if metavar == "N" else str)
        return added

    for function in (_run, _plan, _submit):
        added = command(function, {"out": ("DIR", "the output folder")}, _COLUMNS, _READING, _RESOURCES)
        added.add_argument(
            "source",
            nargs="+",
            metavar="CONFIG|DATA",
            help="a YAML config; or files, folders or a sample sheet to run the default steps on",
        )
        added.add_argument(
            "--covariates",
            action="append",
            metavar="A,B",
            help="columns to adjust the tests of --condition for, such as sex,age",
        )
        added.add_argument("--doublets", action="store_true", help="find doublets in each sample, and drop them")
        added.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="change a key of the config or an argument of a step, such as pca.n_comps=30; repeatable",
        )
        added.add_argument("--overwrite", action="store_true", help="delete an earlier result in the output folder")
        added.set_defaults(paths_from=None, config=None)
        if function is _run:
            added.add_argument(
                "--paths-from",
                type=Path,
                metavar="DIR",
                help="where the config's relative paths start (default: its own folder)",
            )
        if function is _plan:
            added.add_argument("--json", action="store_true", help="print the plan as JSON")
    added = command(_convert, _READING, _RESOURCES)
    added.add_argument("source", nargs="+", metavar="SOURCE", help=_DATA)
    added.add_argument("store", metavar="STORE.zarr", help="the store to write, or a .h5ad file")
    added.add_argument("--overwrite", action="store_true", help="replace the store if it exists")
    added = command(_export, {"input": ("DATA", "where the run's input now is, if it has moved")}, _RESOURCES)
    added.add_argument("result", metavar="RESULT", help="a run's output folder, or its result.zarr")
    added.add_argument("path", metavar="FILE.h5ad", help="the file to write, or a .zarr store")
    added.add_argument("--cellxgene", action="store_true", help="put the counts in raw, and list what CELLxGENE needs")
    added.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    command(_info, {"orientation": _READING["orientation"]}).add_argument(
        "source", nargs="+", metavar="DATA", help=_DATA
    )
    command(_verify, _RESOURCES).add_argument(
        "store", metavar="STORE.zarr", help="the store to check, or a run's output folder"
    )
    command(_schema)
    return parser


def _given(arguments: argparse.Namespace, *groups: Iterable[str]) -> dict[str, Any]:
    """Return those of the named options that were given."""
    return {name: value for group in groups for name in group if (value := getattr(arguments, name)) is not None}


def _data(arguments: argparse.Namespace) -> str | list[str]:
    return arguments.source[0] if len(arguments.source) == 1 else arguments.source


def _names_config(arguments: argparse.Namespace) -> bool:
    return any(Path(each).suffix.lower() in CONFIG_SUFFIXES for each in arguments.source)


def _config(arguments: argparse.Namespace) -> "Config":
    from .pipeline.config.model import load_config
    from .pipeline.config.overrides import from_command_line, parse_override

    overrides = _given(arguments, _COLUMNS, _READING)
    if arguments.covariates:
        overrides["covariates"] = [name.strip() for name in ",".join(arguments.covariates).split(",")]
    overrides |= {f"compute.{name}": value for name, value in _given(arguments, _RESOURCES).items()}
    overrides |= {key: value for key, value in (("output", arguments.out), ("overwrite", arguments.overwrite)) if value}
    overrides |= {"doublets": True} if arguments.doublets else {}
    changes = [*from_command_line(overrides).items(), *map(parse_override, arguments.set)]
    if not _names_config(arguments):
        if not any(key == "output" for key, _ in changes):
            if arguments.command is not _plan:
                raise InputError(
                    "Say where the results go, with --out DIR. If you meant to give a config, end its name in .yaml."
                )
            changes += from_command_line({"output": f"scdimred-plan-{os.getpid()}"}).items()  # never made
        return load_config({"input": _data(arguments)}, changes)
    if len(arguments.source) > 1:
        raise InputError("Give one config, or data. To run a config on other data, add --set input=DATA.")
    return load_config(arguments.source[0], changes, arguments.paths_from)


def _run(arguments: argparse.Namespace) -> int:
    """Run a config, or the default steps on some data. The same command continues a run that was stopped."""
    from .io.discover.folders import METRICS, SCORES_TABLE
    from .pipeline.runs.runner import run_single
    from .pipeline.runs.scores import summary
    from .pipeline.sweep import run_sweep, sweep_summary

    if not (config := arguments.config or _config(arguments)).sweep:
        metrics, _ = run_single(config)
        print(f"{summary(metrics)}\nIn {config.output}: {', '.join([*metrics['files'], METRICS])}")
        return 0
    table = run_sweep(config)
    print(f"{sweep_summary(table)}\nIn {config.output}: {SCORES_TABLE}")
    return SOME_FAILED if (table["error"] != "").any() else 0


def _plan(arguments: argparse.Namespace) -> int:
    """Estimate the time, memory and disk space of a run from a small sample of its cells."""
    from .pipeline.plan import plan, plan_summary

    planned = plan(_config(arguments))
    print(json.dumps(planned, indent=2) if arguments.json else plan_summary(planned))
    return 0


def _run_options(arguments: argparse.Namespace) -> list[str]:
    """Return the options that were given, as words for a job's `scdimred run`."""
    options = _given(arguments, ["out"], _COLUMNS, _READING, _RESOURCES)
    words = [f"{flag(name)}={value}" for name, value in options.items()]
    words += [f"--{name}={each}" for name in ("covariates", "set") for each in getattr(arguments, name) or ()]
    return words + ["--overwrite"] * arguments.overwrite + ["--doublets"] * arguments.doublets


def _submit(arguments: argparse.Namespace) -> int:
    """Submit a run as a cluster job. If it reaches its time limit, it is queued again and continues."""
    from .pipeline.submit import submit

    config, file = _config(arguments), Path(arguments.source[0]).expanduser()
    words = _run_options(arguments)
    if file.suffix.lower() in CONFIG_SUFFIXES:
        job, folder = submit(config, file, words)
    else:
        job, folder = submit(config, None, [*words, "--", *arguments.source])
    print(f"Submitted job {job}. Its script and log are in {folder}")
    return 0


def _convert(arguments: argparse.Namespace) -> int:
    """Convert one or more inputs into one zarr store, which is fast to read and has checksums."""
    from .files.conversion import convert

    with settings.override(**_given(arguments, _RESOURCES)):
        convert(_data(arguments), arguments.store, overwrite=arguments.overwrite, **_given(arguments, _READING))
    print(f"Wrote {arguments.store}")
    return 0


def _export(arguments: argparse.Namespace) -> int:
    """Write a result as one file for other tools: logged values, counts of all genes, annotations and embeddings."""
    from .files.conversion import read_for_streaming
    from .files.exporting import export

    with settings.override(**_given(arguments, _RESOURCES)):
        result = arguments.result
        if arguments.input:
            result = read_for_streaming(result, input=arguments.input)
        export(result, arguments.path, arguments.overwrite, cellxgene=arguments.cellxgene)
    print(f"Wrote {arguments.path}")
    return 0


def _info(arguments: argparse.Namespace) -> int:
    """Show the shape, density, layout, size and label columns of some data."""
    from .files.info import describe

    print(describe(_data(arguments), orientation=arguments.orientation))
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    """Check that no part of a zarr store is missing or damaged."""
    from .io.discover.folders import result_in
    from .io.storage.locations import is_url
    from .io.verification import verify

    with settings.override(**_given(arguments, _RESOURCES)):
        print(verify(arguments.store if is_url(arguments.store) else result_in(Path(arguments.store))))
    return 0


def _schema(arguments: argparse.Namespace) -> int:
    """Print the JSON schema of configs, for editors."""
    from .pipeline.config.schema import schema

    print(json.dumps(schema(), indent=1))
    return 0


def _compile_ahead(arguments: argparse.Namespace, until_done: ExitStack) -> bool:
    """Start the second process of a first run, and return whether it started."""
    from .pipeline.compile_ahead import compiling_ahead

    if not (arguments.set or _names_config(arguments)):  # no need to wait for the imports that a config takes
        return until_done.enter_context(compiling_ahead(arguments.workers, arguments.memory))
    config = arguments.config = _config(arguments)
    is_useful = any(step.name == "neighbors" for step in config.steps)
    return is_useful and until_done.enter_context(compiling_ahead(config.compute.workers, config.compute.memory))


def _start_process(arguments: argparse.Namespace, until_done: ExitStack) -> None:
    """Import the libraries quickly, with settings that only a process of our own may change."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # steps use one BLAS thread, so start no others
    gc.disable()  # imports make half a million lasting objects, which the collector would visit again and again
    is_compiling = arguments.command is _run and _compile_ahead(arguments, until_done)
    import_module(".pipeline.runs.runner" if arguments.command is _run else ".files.reading", __package__)
    gc.freeze()
    gc.set_threshold(1_000_000 if is_compiling else 100_000)  # compiling makes as many again
    gc.enable()


@with_stack_room
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. With no `argv`, it also tunes the process for that command."""
    arguments = _parser().parse_args(argv)
    try:
        with stoppable(), ExitStack() as until_done:
            until_done.enter_context(called_with(flags=set(vars(arguments)), config="set" in arguments))
            if argv is None:
                _start_process(arguments, until_done)
            return int(arguments.command(arguments))
    except InputError as error:
        print(f"scdimred: {error}", file=sys.stderr)
        return BAD_INPUT
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return 128 + stopped.signal
    except (OSError, MemoryError) as error:
        print(f"scdimred: failed: {str(error) or 'out of memory'}", file=sys.stderr)
        return FAILED
    finally:
        if argv is None:
            gc.freeze()  # or the interpreter's exit would visit every object
