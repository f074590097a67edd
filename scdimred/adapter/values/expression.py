"""Finding the values that a step needs: the counts, or the expression from before scaling."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine.progress import log
from ...errors import InputError, option
from ...matrix.matrix import Matrix
from ...matrix.source import array_source
from ...preprocessing.normalization import Logarithm, Normalizer
from ...stats.totals import numbers_in
from .counts import JUST_COUNTS, choose_counts
from .held import Held, held_in, refusal
from .matrices import element_of
from .notes import Element, holds_for
from .preparation import stored_scaler

SPLICING_LAYER = re.compile(r"spliced|ambiguous|nascent|mature|spanning|intron", re.IGNORECASE)
TESTABLE = ("log", "normalized", "continuous")  # best first; then come the new kinds that are logarithms


class Expression(NamedTuple):
    element: Element
    held: Held

    @property
    def matrix(self) -> Matrix:
        return self.element.matrix

    @property
    def var(self) -> pd.DataFrame:
        """The annotations of the matrix's genes. Those of raw may differ from those of X."""
        return self.element.var

    @property
    def from_raw(self) -> bool:
        return self.element.name == "raw"

    @property
    def layer(self) -> str | None:
        return self.element.name.removeprefix("layer ") if self.element.name.startswith("layer ") else None


def _layers(adata: AnnData) -> list[str]:
    return [name for name in adata.layers if name is not None and not SPLICING_LAYER.search(name)]


def _has_raw(adata: AnnData) -> bool:
    return adata.raw is not None and adata.raw.X is not None


def _raw_of_same_genes(adata: AnnData) -> Iterator[Element]:
    """Yield raw, subset to the genes of X, if it has them all."""
    if _has_raw(adata):
        raw = element_of(adata, use_raw=True)
        if raw.var.index.equals(adata.var_names):
            yield raw
        elif raw.var.index.is_unique and (genes := raw.var.index.get_indexer(adata.var_names)).min(initial=0) >= 0:
            yield raw._replace(matrix=raw.matrix.take(genes=genes), var=adata.var)


def counts_under(element: Element) -> Element | None:
    """Return the element if it holds counts, or the counts under its deferred transforms, or None."""
    stored = element._replace(matrix=element.matrix.before())
    if element.matrix.depth_factors is not None:  # only counts can be normalised
        return stored
    return stored if held_in(stored).kind == "counts" else None


def find_counts(adata: AnnData) -> Element | None:
    """Find the counts of X's genes by `choose_counts`. Only layers whose names suggest counts are considered."""
    x = None if adata.X is None else element_of(adata)
    layers = [name for name in _layers(adata) if JUST_COUNTS.fullmatch(name) or "count" in name.lower()]
    return choose_counts(x, layers, partial(element_of, adata), _raw_of_same_genes(adata), counts_under)


def counts_of(adata: AnnData, step: str, remedy: str = "") -> Element:
    if (counts := find_counts(adata)) is not None:
        return counts
    element = element_of(adata)
    remedy = (
        "The counts are in neither X, layers['counts'] nor raw. Start from the input or a result.zarr with sd.read, "
        f"or copy X to layers['counts'] before normalising. {remedy}"
    ).strip()
    if held_in(element).kind == "scaled" and held_in(element).known_by == "record":
        raise InputError(f"{step} needs the counts, but X holds scaled values. {remedy}")
    raise refusal(element, step, "the counts", remedy)


def _unscaled(adata: AnnData, element: Element, use_raw: bool = True) -> Expression | None:
    """Return the values from before `pp.scale` and `pp.regress_out`, or None if they cannot be recovered."""
    element = element._replace(matrix=element.matrix.unscaled())
    held = held_in(element)
    if held.kind != "scaled":
        return Expression(element, held)
    if held.before is None or element.name == "raw":
        return None
    copies = [element_of(adata, name) for name in _layers(adata)] + list(_raw_of_same_genes(adata) if use_raw else ())
    for other in (each._replace(matrix=each.matrix.unscaled()) for each in copies):
        if held.before.note and holds_for(held.before.note, other):
            return Expression(other, held.before)
    scaler = stored_scaler(adata, held.scaling)
    if scaler is None or (restored := scaler.restored(element.matrix)) is None:
        return None
    element = element._replace(matrix=Matrix.of(array_source(element.name, restored)))
    if held.before.note is None:
        found = held_in(element._replace(uns={key: adata.uns[key] for key in adata.uns.keys() & {"log1p"}}))
        return None if found.kind == "scaled" else Expression(element, found)
    element = element._replace(matrix=replace(element.matrix, values=held.before.kind))
    return Expression(element, held.before) if holds_for(held.before.note, element) else None


def find_unscaled(adata: AnnData) -> Expression | None:
    """Return X as it was before any scaling, or None if that cannot be recovered."""
    return _unscaled(adata, element_of(adata))


def _gone(element: Element, takes_layer: bool = False) -> InputError:
    choose = "choose the logged values with layer=" if takes_layer else "put the logged values back in X"
    return InputError(
        f"{element.matrix.source.name} holds scaled values or residuals, and the values from before are gone. Set "
        "adata.raw = adata before pp.scale and pp.regress_out, or use pp.pca(scale=True), or "
        f"{choose}. If they were never scaled, declare them with {option('values')}: continuous or log."
    )


def unscaled(adata: AnnData, layer: str | None = None) -> Expression:
    """Return X or a layer as it was before we scaled it. Values that were scaled elsewhere are returned unchanged."""
    element = element_of(adata, layer)
    if found := _unscaled(adata, element):
        return found
    if (held := held_in(element)).known_by == "record":
        raise _gone(element)
    return Expression(element, held)


def _is_testable(held: Held) -> bool:
    """Return whether markers can compare these values between cells."""
    return held.kind in TESTABLE or held.logarithm is not None


def _rank(found: Expression) -> tuple[int, bool]:
    place = (*TESTABLE, found.held.kind).index(found.held.kind) + (not _is_testable(found.held))
    return place, found.held.known_by in ("mark", "guess")


def _logged_instead(adata: AnnData, found: Expression) -> Expression | None:
    """Normalise and log the counts behind a new kind that is no expression, such as Pearson residuals."""
    kept = (totals for each in found.matrix.transforms if (totals := each.cell_totals()) is not None)
    totals, note = next(kept, None), found.held.note
    if totals is None and note and 2 * len(found.var) < note["entries"]["genes"]["length"]:
        return None  # the totals of the few genes that are left say little
    if (counts := find_counts(adata)) is None:
        return None
    log.info(f"X holds {found.held}, so its counts are used instead, normalised to 10,000 and logged.")
    matrix = Logarithm().transform(Normalizer.of(1e4, None).transform(counts.matrix, totals))
    return Expression(found.element._replace(matrix=matrix), Held("log", "record", np.e))


def with_true_zeros(adata: AnnData, found: Expression) -> Matrix:
    """Return the matrix in which to count detections: that found, or the counts if it is a new kind without zeros."""
    if found.held.is_new_kind and found.held.lost_zeros:
        counts = counts_under(found.element) or (None if found.from_raw else find_counts(adata))
        return found.matrix if counts is None else counts.matrix
    return found.matrix


def find_expression(adata: AnnData, layer: str | None = None, use_raw: bool | None = None) -> Expression | None:
    """Find the values that best represent expression, before any scaling.

    A layer or `use_raw=True` is obeyed. Otherwise logged values win, in raw before X as in scanpy; then normalised or
    continuous ones; then new kinds that are logarithms; then the only logged layer; then the logged counts, if X holds
    another new kind; and last whatever else X or raw holds.
    """
    if layer is not None or use_raw:
        return _unscaled(adata, element_of(adata, layer, bool(use_raw)))
    found, own = [], None
    if use_raw is None and _has_raw(adata) and (raw := _unscaled(adata, element_of(adata, use_raw=True))):
        if _rank(raw) == (0, False):
            return raw
        found.append(raw)
    if (adata.X is not None or not found) and (own := _unscaled(adata, element_of(adata), use_raw is None)):
        found.append(own)
    best = min(found, key=_rank, default=None)
    if best is None or not _is_testable(best.held):
        layers = filter(None, (_unscaled(adata, element_of(adata, name)) for name in _layers(adata)))
        if len(logged := [each for each in layers if each.held.kind == "log" and each.held.known_by != "guess"]) == 1:
            log.info(f"Using the logged values in {logged[0].element.name}.")
            return logged[0]
        if own and own.held.is_new_kind:
            return _logged_instead(adata, own) or own
    return best


def expression_of(
    adata: AnnData, step: str, layer: str | None = None, use_raw: bool | None = None, *, any_kind: bool = False
) -> Expression:
    """Like `find_expression`, but refuse counts unless the user chose them, since depth would confound them."""
    if (found := find_expression(adata, layer, use_raw)) is None:
        raise _gone(element_of(adata, layer, bool(use_raw)), takes_layer=True)
    matrix, chosen = found.matrix, any_kind or layer is not None or use_raw
    if not (chosen or matrix.transforms or matrix.values or found.held.note) and found.held.kind in TESTABLE:
        numbers_in(matrix)  # a few cells of another kind may lie between those that were sampled
        found = Expression(found.element, held_in(found.element))
    if found.held.kind == "log" and found.held.known_by == "guess" and not any_kind:
        log.warning(
            f"Nothing shows what {matrix.source.name} holds, so it is taken for natural logarithms, as in scanpy. To "
            f"confirm that, use {option('values', 'log')}. Give any other base in uns['log1p']['base']."
        )
    if _is_testable(found.held) or chosen or len(found.var) == 1:  # one gene has no depth to correct for
        return found
    remedy = "Run pp.normalize_total and pp.log1p first, or choose the values with layer= or use_raw=True."
    if found.held.is_new_kind:
        remedy = "Keep the counts in layers['counts'] or the logged values in raw, or choose the values with layer=."
    raise refusal(found.element, step, "logged values", remedy)
