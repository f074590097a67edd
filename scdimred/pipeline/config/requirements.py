"""Checks of what the steps declare, which find a missing column or a wrong order before any step runs."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from anndata import AnnData

from ...adapter.annotations import batches_of, column_of
from ...adapter.donor_samples import donor_samples
from ...adapter.lazy.names import columns_on_disk
from ...adapter.memory import held_by
from ...adapter.steps.declaration import Key, entries_in, maker_of
from ...engine import budget
from ...errors import InputError, suggest
from ...matrix.source import Source
from ...metrics.labels import encode_labels
from .model import CONDITION_STEPS, Config
from .steps import Step, declared, step_parameters

_SMALL_PANEL = 50  # genes, up to which X itself serves as the embedding
_PCS, _GRAPH = Key("obsm", "X_pca"), Key("uns", "neighbors")
_FILTERS, _VARIABLE_GENES = Key("uns", "filters"), Key("var", "highly_variable")


def check_order(config: Config) -> None:
    """Refuse steps that would fail on any data, or that would overwrite the labels."""
    transformed_by: dict[str | None, list[str]] = {}  # the steps that have changed X, and each layer
    for step in config.steps:
        declaration, done = declared(step.name), transformed_by.setdefault(step.arguments.get("layer"), [])
        if any(map(step.arguments.get, declaration.spares_x)):
            done = []
        unfit = [name for name in done if declaration.takes and declared(name).gives not in declaration.takes]
        if unfit and unfit[-1] == done[-1] and not step.adapt:  # the last one decides what X holds
            remedy = "Keep one of them." if unfit[0] == step.name else f"Move it before {unfit[0]}."
            raise InputError(f"The step {step.name} cannot come after {unfit[0]}. {remedy}")
        if declaration.gives and step.usual:
            done[:] = [] if declaration.gives == "counts" else [*done, step.name]
        if declaration.clusters and config.labels and Key("obs", config.labels).among(step.makes):
            raise InputError(
                f"The step {step.name} would overwrite the labels in obs[{config.labels!r}]. Give its clusters another "
                f"name with its argument key_added, as in --set {step.name}.key_added=clusters."
            )


def check_input(config: Config, adata: AnnData) -> None:
    """Refuse steps that need an entry which neither the input nor an earlier step has. X is not read."""
    columns = [str(name) for name in adata.obs.columns]
    made = [key for step in config.steps for key in step.makes]
    named = {config.labels, config.batch, config.donor} | {key.name for step in config.steps for key in step.needs}
    for name in filter(named.__contains__, columns_on_disk(adata.obs)):
        column_of(adata.obs, name)  # raises, saying that the column was too large to load
    roles = [(key, getattr(config, key)) for key in ("labels", "batch", "donor", "condition")]
    roles += [("covariates", name) for name in config.covariates or () if not Key("obs", name).among(made)]
    for key, name in roles:
        if name is not None and name not in columns:
            raise InputError(f"{key}: the input has no column {name!r} in obs. {suggest(name, columns)}")
    if config.labels:
        encode_labels(adata.obs[config.labels])  # refuses a continuous column
    if config.batch:
        batches_of(adata, config.batch)  # refuses missing values
    _check_designs(config, adata)
    available = entries_in(adata, [Key(part, "", prefix=True) for part in ("obs", "obsm", "obsp", "uns")])
    available = [key for key in available if key != _GRAPH or "connectivities" in adata.obsp]
    few_genes = adata.n_vars <= _SMALL_PANEL
    for number, step in enumerate(config.steps):
        later = config.steps[number + 1 :]
        for needed in step.needs:
            adapts = step.adapt and needed.part == "obs"
            on_x = needed == _PCS and few_genes and "use_rep" in step_parameters(step.name)
            if not (needed.among(available) or adapts or (on_x and not _maker_in(later, needed))):
                raise _missing(step, needed, later, adata)
        available += step.makes
        few_genes |= declared(step.name).narrows(step.arguments)


def check_budget(steps: Sequence[Step], adata: AnnData) -> float:
    """Refuse now the largest of the coming steps that is sure not to fit the budget. X is not read.

    Filters can only make a step smaller. Until they have run, it is sure to need only what it would for no cells.
    Return the most that a step after the first may need.
    """
    sure, most = {"Reading the matrix": float(Source.reader_bytes)}, list[float]()
    made, n_nodes, same_cells, same_genes = list[Key](), 0, True, True
    widths = {Key("obsm", name): (*each.shape, 1)[1] for name, each in adata.obsm.items()}
    for step in steps:
        declaration = declared(step.name)
        cost, arguments, by_shape = declaration.cost, declaration.with_defaults(step.arguments), 0.0
        has_inputs = all(entries_in(adata, [key]) and not key.among(made) for key in step.needs)
        if has_inputs and not step.adapt and not _VARIABLE_GENES.among(made):
            by_shape = cost.least_bytes(adata, arguments)
        n_nodes = cost.nodes(adata.n_obs, arguments) if cost.nodes else n_nodes
        count, width = n_nodes if cost.growth else adata.n_obs, max([1, *(widths.get(key, 1) for key in step.needs)])
        by_cells = cost.least_for_cells(count * same_cells, width if same_genes else 1, arguments)
        purpose = f"The step {step.name}"
        sure[purpose] = max(sure.get(purpose, 0), by_cells, by_shape * (same_cells and same_genes))
        most.append(max(by_shape, cost.least_for_cells(count, width, arguments)))
        width = min(cost.width(arguments), adata.n_vars) if cost.width else width
        widths |= {key: width for key in step.makes if key.part == "obsm"}
        made += step.makes
        same_cells &= not declaration.drops_cells
        same_genes &= not (declaration.narrows(step.arguments) or _FILTERS.among(made))
    with budget.holding(held_by(adata)), budget.foreseeing(later := max(most[1:], default=0)):
        budget.require(max(sure.values()), max(sure, key=sure.__getitem__))
    return later


def _check_designs(config: Config, adata: AnnData) -> None:
    """Refuse too few donors or a confounded condition now, and not after the cells are clustered."""
    # The user's own subset may change the design; the default filter of doublets does not.
    for step in takewhile(lambda step: step.name != "subset" or step.adapt, config.steps):
        if step.name in CONDITION_STEPS:
            condition, donor, covariates = map(step.arguments.get, ("condition", "donor", "covariates"))
            covariates = [name for name in np.ravel(covariates or []).tolist() if name in adata.obs]
            if condition in adata.obs and donor in adata.obs:
                donor_samples(adata, str(condition), str(donor), covariates, step.arguments.get("reference"))


def _maker_in(steps: tuple[Step, ...], key: Key) -> str | None:
    return next((step.name for step in steps if key.among(step.makes)), None)


def _missing(step: Step, key: Key, later: tuple[Step, ...], adata: AnnData) -> InputError:
    if maker := _maker_in(later, key):
        remedy = f"Move {maker} before it."
    elif maker := maker_of(key):
        remedy = f"Add the step {maker.partition('.')[2]} before it."
    else:
        remedy = suggest(key.name, getattr(adata, key.part))
    if key.part == "obs":
        return InputError(f"The step {step.name} needs a column {key.name!r} in obs, and finds none. {remedy}")
    return InputError(f"The step {step.name} needs {key.name!r}, which no earlier step makes. {remedy}")
