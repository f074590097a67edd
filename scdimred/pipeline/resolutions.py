"""Runs of a sweep that differ only in Leiden's resolution share one call, which clusters at each in parallel."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from anndata import AnnData

from ..adapter.steps.outdating import outdate
from ..adapter.steps.rollback import shallow_copy
from .config.steps import Step, declared
from .resume.fingerprints import digest
from .runs.runner import Run

_TEMPORARY_KEY = "resolution in a sweep"


@dataclass(frozen=True)
class _SharedLeiden(Step):
    """A Leiden step that computes all the `wanted` resolutions on the first call, and keeps them in `found`."""

    wanted: set[float] = field(default_factory=set)
    found: dict[float, tuple[Any, Any]] = field(default_factory=dict)

    def call(self, adata: AnnData, arguments: dict[str, Any]) -> None:
        resolution, key = arguments["resolution"], self.makes[0].name
        if resolution not in self.found:
            several = sorted(self.wanted | {resolution})
            super().call(adata, arguments | {"resolution": several, "key_added": _TEMPORARY_KEY})
            for each in several:
                name = declared(self.name).made({"resolution": [each], "key_added": _TEMPORARY_KEY})[0].name
                self.found[each] = adata.obs.pop(name).array, adata.uns.pop(name)
        self.wanted.discard(resolution)
        before = shallow_copy(adata)
        adata.obs[key], adata.uns[key] = self.found[resolution]
        outdate(adata, before, self.makes)
        if not self.wanted:
            self.found.clear()


def sharing_leiden(runs: dict[str, Run]) -> dict[str, Run]:
    """Return the runs with their Leiden steps linked. Their results do not change."""
    siblings: dict[str, tuple[set[float], dict[float, Any]]] = defaultdict(lambda: (set(), {}))

    def shared(step: Step, before: str) -> Step:
        resolution = step.arguments.get("resolution")
        if step.name != "leiden" or not isinstance(resolution, float) or step.arguments.get("restrict_to"):
            return step
        wanted, found = siblings[digest(before, sorted((step.arguments | {"resolution": None}).items()))]
        wanted.add(resolution)
        return _SharedLeiden(step.name, step.arguments, step.adapt, wanted, found)

    return {
        name: replace(run, config=replace(run.config, steps=tuple(map(shared, run.config.steps, run.keys))))
        for name, run in runs.items()
    }
