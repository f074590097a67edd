"""A step's declaration of what it needs, makes and outdates. Config checks, plans, schema and report use it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from inspect import Parameter, signature
from typing import Any, NamedTuple

from anndata import AnnData

from ...errors import check_choice, suggest

Arguments = Mapping[str, Any]


class Key(NamedTuple):
    """An entry of `obs`, `var`, `obsm`, `varm`, `obsp` or `uns`. With `prefix`, all that start with `name`."""

    part: str
    name: str
    prefix: bool = False

    def covers(self, other: "Key") -> bool:
        return self.part == other.part and (other.name.startswith(self.name) if self.prefix else self == other)

    def among(self, keys: Iterable["Key"]) -> bool:
        return any(key.covers(self) for key in keys)


# A pattern for keys. "obs/{key_added}" gives one key for each name in that argument, and none if it is None.
# "obsm/{key_added|X_pca}" has a default, and "obs/pct_*" is a prefix. For anything else, use a function.
Template = str | Callable[[Arguments], Iterable[Key]]


def _expand(template: Template, arguments: Arguments) -> Iterable[Key]:
    if callable(template):
        return template(arguments)
    part, _, pattern = template.removesuffix("*").partition("/")
    if not (slot := re.fullmatch(r"(.*)\{(\w+)(?:\|(.*))?\}(.*)", pattern)):
        return [Key(part, pattern, template.endswith("*"))]
    start, argument, default, end = slot.groups()
    value = default if arguments[argument] is None else arguments[argument]
    names = value if isinstance(value, list | tuple | dict) else [value]
    return [Key(part, start + name + end, template.endswith("*")) for name in names if isinstance(name, str)]


def embedding_used(arguments: Arguments) -> list[Key]:
    """Return the embedding that a step needs, given its `use_rep` and `n_pcs` arguments."""
    name = arguments["use_rep"] or ("X" if arguments["n_pcs"] == 0 else "X_pca")
    return [] if name == "X" else [Key("obsm", name)]


class Size(NamedTuple):
    """The size of the data after a step, for `scdimred plan`."""

    cells: int
    nodes: int  # the cells that are in the graph
    edges: float
    width: int  # of the widest embedding
    pca_genes: int
    entries_a_cell: float
    threads: int
    held: float  # bytes of results in memory, before the step and after it
    held_after: float
    baseline: float  # bytes of the process without results


@dataclass(frozen=True)
class Cost:
    """A step's memory, and how its time grows if it is more than a pass over the cells, for plans and checks."""

    peak_bytes: Callable[[Size, Arguments], float] = lambda size, arguments: 0
    scratch_bytes: Callable[[Size, Arguments], float] = lambda size, arguments: 0  # beside the results there
    growth: float | None = None  # time is proportional to the graph's nodes to this power
    nodes: Callable[[int, Arguments], int] | None = None  # of its graph, given the cells
    # What it cannot do without on these cells and genes, even in bands. A run refuses that before its earlier steps.
    least_bytes: Callable[[AnnData, Arguments], float] = lambda adata, arguments: 0
    # The same, where it follows from the number of cells (with `growth`, of nodes) and the width of the embedding
    # that it reads. Those are known before the earlier steps have made their results.
    least_for_cells: Callable[[int, int, Arguments], float] = lambda n_cells, width, arguments: 0
    width: Callable[[Arguments], int] | None = None  # of the embedding that it makes, if not that of the one it reads


@dataclass(frozen=True)
class Declaration:
    """The arguments of `@step`.

    Parameters
    ----------
    needs, makes
        The entries that must exist before the step, and those that it writes.
    choices
        The allowed values of some arguments.
    takes, gives
        The kinds of values that X, or its `layer`, may hold before the step (default: any), and the kind after it.
    spares_x
        The arguments that, when given, make it leave X and the layers alone, so that `takes` and `gives` do not apply.
    describes
        The entry that the step's results describe. They become outdated when it changes.
    computed
        Whether its results derive from the transformed X, so `pp.restore_counts` drops those that are not in `obs`.
    clusters
        Whether the columns that it makes are clusterings, which a run then scores.
    drops_cells, picks_genes
        Whether it may remove cells, and whether it may leave so few genes that X can serve as an embedding.
    """

    function: Callable[..., Any]
    needs: Sequence[Template] = ()
    makes: Sequence[Template] = ()
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    takes: Collection[str] = ()
    gives: str | None = None
    spares_x: Collection[str] = ()
    describes: Template | None = None
    computed: bool = False
    clusters: bool = False
    drops_cells: bool = False
    picks_genes: Callable[[Arguments], Any] | bool = False
    cost: Cost = Cost()

    def with_defaults(self, arguments: Arguments) -> dict[str, Any]:
        parameters = signature(self.function).parameters.items()
        defaults = {name: None if each.default is Parameter.empty else each.default for name, each in parameters}
        return defaults | dict(arguments)

    def _keys(self, templates: Iterable[Template], arguments: Arguments) -> list[Key]:
        arguments = self.with_defaults(arguments)
        return [key for template in templates for key in _expand(template, arguments)]

    def needed(self, arguments: Arguments) -> list[Key]:
        return self._keys(self.needs, arguments)

    def made(self, arguments: Arguments) -> list[Key]:
        return self._keys(self.makes, arguments)

    def subject(self, arguments: Arguments) -> Key | None:
        return next(iter(self._keys([self.describes] if self.describes else [], arguments)), None)

    def narrows(self, arguments: Arguments) -> bool:
        return bool(self.picks_genes(self.with_defaults(arguments)) if callable(self.picks_genes) else self.picks_genes)

    def check_choices(self, arguments: Arguments, prefix: str = "") -> None:
        """Check the arguments against `choices`. None is allowed where it is the default."""
        defaults = self.with_defaults({})
        for name, choices in self.choices.items():
            given = arguments.get(name, defaults[name])
            if given is not None or defaults[name] is not None:
                for word in given if isinstance(given, list | tuple) else [given]:
                    check_choice(prefix + name, word, choices)


def declaration_of(function: Callable[..., Any]) -> Declaration:
    """Return the declaration of a `@step`, or an empty one for any other function."""
    return getattr(function, "declaration", None) or Declaration(function)


def public_steps() -> dict[str, Callable[..., Any]]:
    """Return the public steps by name, such as "pp.pca". They import this module, so they are imported late."""
    modules = {name: import_module(f"scdimred.{name}") for name in ("pp", "tl", "get")}
    return {f"{space}.{name}": getattr(module, name) for space, module in modules.items() for name in module.__all__}


def usual_results(*, only_computed: bool = False) -> dict[str, list[Key]]:
    """Return the keys that each public step makes with default arguments, except those whose names vary."""
    declared = {name: declaration_of(function) for name, function in public_steps().items()}
    return {
        name: [key for key in each.made({}) if key.name]
        for name, each in declared.items()
        if each.computed or not only_computed
    }


def maker_of(key: Key) -> str | None:
    """Return the name of the public step that usually makes this entry."""
    makers = [(made.prefix, name) for name, keys in usual_results().items() for made in keys if made.covers(key)]
    return min(makers, key=lambda maker: maker[0])[1] if makers else None


def hint_for(key: Key, present: Iterable[object]) -> str:
    """Return a hint for a missing entry: the step that makes it, or else the nearest name."""
    return f"Run {maker} first." if (maker := maker_of(key)) else suggest(key.name, present)


def entries_in(adata: AnnData, keys: Collection[Key]) -> list[Key]:
    """Return the entries of the AnnData that match these keys."""
    parts = dict.fromkeys(key.part for key in keys)
    present = (Key(part, name) for part in parts for name in getattr(adata, part) if isinstance(name, str))
    return [entry for entry in present if entry.among(keys)]


def remove(adata: AnnData, entries: Iterable[Key]) -> None:
    for part, name, _ in entries:
        del getattr(adata, part)[name]
