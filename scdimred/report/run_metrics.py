"""The layout of metrics.json, which a run fills in and its report reads. docs/configs.md explains each key."""

from typing import Any, TypedDict

# A step's name, arguments, parameters, seed, seconds, peak memory and reads, and the shape that it left.
StepRecord = dict[str, Any]


class RunProvenance(TypedDict):
    fingerprint: str
    finished: str
    config: dict[str, Any]
    inputs: dict[str, str | None]
    versions: dict[str, str]
    workers: int
    memory_budget: int
    steps: list[StepRecord]
    checkpoint_seconds: float


class Metrics(TypedDict, total=False):
    n_cells: int
    n_genes: int
    n_cells_read: int
    n_genes_read: int
    rows: str  # what they are called: "cells", "samples" (bulk) or "cells or samples"
    features: str  # "genes", "peaks" or "antibodies"
    labels: str | None
    batch: str | None
    clusterings: dict[str, dict[str, Any]]
    batch_mixing: dict[str, float]
    cluster_mixing: dict[str, dict[str, float]]
    panel: dict[str, Any]
    peak_memory: int  # of the whole run, the report included
    notices: list[str]
    warnings: list[str]
    provenance: RunProvenance
    returned: dict[str, Any]
    passes: float
    bytes_read: int
    files: list[str]
