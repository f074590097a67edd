"""Decides from its names and headings whether the rows of a table are cells or genes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import InputError, option
from ..combine.gene_alignment import ENSEMBL
from ..delimited import simplified
from .headings import OF_CELLS, OF_GENES

SURVEYED_NAMES = 5000

_CELL_NAME = re.compile(r"[ACGT]{8,}|(?i:^(?:cell|sample|patient|spot|s|gsm|srr|err)[-_. ]?\d+$|^tcga[-.])")
GENE_NAME = re.compile(
    rf"(?:^|_){ENSEMBL}|^(?:FBgn|WBGene|AT[1-5]G|[NX][MR]_|ILMN_|ERCC[-.])\d+|^\d+_(?:[a-z]_)?at$|\dRik$"
    r"|(?i:^(?:gene|g)[-_. ]?\d{1,6}$(?<!^g\d)(?<!^g\d\d)|^gene[-_. ]?\w$)"
    r"|(?i:(?:^|_)(?:mt[-.](?:co|nd|atp|cyb)\w*|hla[-.]\w+|c\d+orf\d+|(?:loc|linc)\d{5,}"
    r"|(?:m?rp[ls]|slc|znf|zfp|tmem|ccdc|fam|nduf[absv]|abc[a-g]|atp|col|krt|cxcl|ccl|eif|rab|usp|rnf|trim|olfr|wdr"
    r"|ddx|psm[a-e]|hsp[abd]|s100a|cyp|sox|fox[a-p]|hox[a-d]|kcn[a-q]|lrrc|ankrd|arhgap|adam|ube|ppp)\d\w{0,5}"
    r"|a1bg|a2m|aaas|aacs|actb|gapdh|b2m|malat1|xist|xkr4|tp53|trp53|egfr|myc|brca[12]|kras|pten|erbb2|esr1|vim|lyz2?"
    r"|cd(?:3[deg]|4|8[ab]|14|19|34|74|79[ab])|ms4a1|nkg7|gnly|ptprc|epcam|mki67|apoe|alb|ins[12]|gcg|hbb|gfap)$)"
)


class Side(NamedTuple):
    """The names and headings along the rows, or along the columns, of a table."""

    names: Sequence[str]
    headings: Sequence[str]  # of the names, and of the annotations that hold text
    hints: Sequence[str] = ()  # headings of numeric annotations: weaker evidence, as they may be expression


def _share(pattern: re.Pattern[str], names: Sequence[str]) -> float:
    some = names[:: len(names) // SURVEYED_NAMES + 1]
    return sum(pattern.search(name) is not None for name in some) / max(len(some), 1)


def _evidence(side: Side) -> dict[str, str]:
    """Return the reason, if any, to think that this side holds "cells", and that it holds "genes"."""
    found = {}
    for kind, pattern in (("cells", OF_CELLS), ("genes", OF_GENES)):
        if heading := next((each for each in side.headings if pattern.fullmatch(simplified(each))), None):
            found[kind] = f"the heading {heading!r}"
    # One known symbol is not enough, since a sample may be named after the gene that was knocked out in it.
    genes = _share(GENE_NAME, side.names)
    for kind, pattern, enough in (
        ("cells", _CELL_NAME, _share(_CELL_NAME, side.names) > 0.5),
        ("genes", GENE_NAME, genes > 0.02 and genes * len(side.names) > 1.5),
    ):
        if enough:
            found[kind] = f"names such as {next(name for name in side.names if pattern.search(name))!r}"
    return found


def orientation_of(name: str, rows: Side, columns: Side) -> tuple[str, str]:
    """Return the orientation and the evidence for it. No evidence, or evidence both ways, is an error."""
    of_rows, of_columns = _evidence(rows), _evidence(columns)
    if not of_rows and not of_columns:
        of_rows, of_columns = (_evidence(Side((), side.hints)) for side in (rows, columns))
    reasons = {
        "cells_by_genes": of_rows.get("cells") or of_columns.get("genes"),
        "genes_by_cells": of_rows.get("genes") or of_columns.get("cells"),
    }
    if len(found := [(orientation, reason) for orientation, reason in reasons.items() if reason]) == 1:
        return found[0]
    raise InputError(
        f"{name} does not show clearly whether its rows ({', '.join(rows.names[:2])}, …) or its columns "
        f"({', '.join(columns.names[:2])}, …) are the genes. Use {option('orientation', 'cells_by_genes')} if each row "
        f"is a cell or sample, or {option('orientation', 'genes_by_cells')} if each row is a gene."
    )
